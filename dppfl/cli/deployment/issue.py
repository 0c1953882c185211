"""`dppfl issue`."""

from pathlib import Path

import click

from dppfl.cli.deployment._shared import FILE, ROLES, operator_argument, writing


@click.command("issue", short_help="Sign a broker's or a bridge's certificate, or renew any.")
@operator_argument
@click.argument("request", type=FILE)
@click.option("--role", required=True, type=ROLES, help="The role that you expect it to ask for.")
@click.option(
    "--out", required=True, type=click.Path(file_okay=False, path_type=Path), metavar="DIR"
)
@click.option("--days", type=click.IntRange(1, 3650), default=3650, help="How long it is valid.")
def command(folder: Path, request: Path, role: str, out: Path, days: int) -> None:
    """Write certificate.pem and authority.pem for a signing request.

    This does not put anyone on the ledger: a new client needs `dppfl enrol`.
    """
    from dppfl.identity.agent_folder import AgentFolder, authority_in, operator_folder
    from dppfl.identity.enrolment import Applicant
    from dppfl.schemas.errors import InputError

    authority, applicant = authority_in(operator_folder(folder)), Applicant.read(request)
    if applicant.role != role:
        raise InputError(f"{request} asks for the role {applicant.role}, not {role}")
    issued = AgentFolder(out)
    if issued.certificate_file.exists():
        raise InputError(f"--out: {out} has a certificate already; name a new folder")
    with writing(out):
        issued.write_identity(authority, applicant.certificate(authority, days), key=None)
    click.echo(f"Issued to {applicant}. Send it the files in {out}.")
