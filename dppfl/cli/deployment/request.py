"""`dppfl request`."""

from pathlib import Path

import click

from dppfl.cli.deployment._shared import ROLES, writing


@click.command("request", short_help="Make a party's own key, and a signing request for it.")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--role", required=True, type=ROLES)
@click.option("--name", help="The party's public name.  [default: the folder's]")
@click.option(
    "--host", "hosts", multiple=True, help="A name or address at which a broker is reached."
)
def command(folder: Path, role: str, name: str | None, hosts: tuple[str, ...]) -> None:
    """Write FOLDER/key.pem, which stays here, and FOLDER/NAME.csr, which goes to the operator.

    A key that is already there is kept, and the request then serves to renew its certificate.
    """
    from dppfl.identity.enrolment import make_request

    with writing(folder):
        path = make_request(folder, name or folder.resolve().name, role, hosts)
    click.echo(f"Send {path} to the operator, and copy what comes back into {folder}.")
