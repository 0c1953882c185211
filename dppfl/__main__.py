from dppfl.cli import main

main(prog_name="dppfl")
