"""The broker rules that each role needs, for brokers that demand the federation's certificates.

The log is public within the federation, so all may read it. A role writes only its own topics.
"""

from typing import get_args, get_type_hints

from dppfl.bus.kafka.topics import topic_prefix
from dppfl.bus.mqtt.wire import Routes
from dppfl.identity.enrolment import BRIDGE
from dppfl.schemas.wire.envelope import Body
from dppfl.schemas.wire.primitives import Role
from dppfl.schemas.wire.topics import Topic

ROLE_AS_PRINCIPAL = r"RULE:^CN=[^,]+,OU=([a-z]+)$/$1/,DEFAULT"


def topics_written_by(role: Role) -> list[Topic]:
    kinds = get_args(get_type_hints(Body)["payload"])
    topics = {kind.topic for kind in kinds if role in kind.roles}
    if role is Role.COMMITTER:
        topics.add(Topic.PROPOSAL)
    return [topic for topic in Topic if topic in topics]


def kafka_acls(federation: str) -> str:
    prefix = topic_prefix(federation)
    everything = f"--resource-pattern-type prefixed --topic {prefix}"

    def rule(roles: list[str], operations: list[str], resources: str) -> str:
        who = " ".join(f"--allow-principal User:{role}" for role in roles)
        what = " ".join(f"--operation {operation}" for operation in operations)
        return " \\\n  ".join(('kafka-acls.sh "$@" --add', who, what, resources))

    lines = [
        "# Run as: sh -e THIS_FILE --bootstrap-server HOST:PORT --command-config ADMIN.properties",
        "# A principal here is the role in a certificate, given this setting on the brokers:",
        f"#   ssl.principal.mapping.rules={ROLE_AS_PRINCIPAL}",
        "# With SASL, put the logins of each role in its place.",
        "",
        "# Everyone reads the log, and checks that the topics keep it",
        rule([*Role, BRIDGE], ["Read", "Describe", "DescribeConfigs"], everything),
        "# These create the topics; the others wait for them",
        rule([Role.OPERATOR, Role.COORDINATOR, Role.COMMITTER], ["Create"], everything),
    ]
    for role in Role:
        roles = [role, BRIDGE] if role is Role.CLIENT else [str(role)]
        topics = " ".join(f"--topic {prefix}{topic}" for topic in topics_written_by(role))
        lines += [f"# Written by: {', '.join(roles)}", rule(roles, ["Write"], topics)]
    return "\n".join(lines)


def mosquitto_acls(federation: str, bridges: list[str]) -> str:
    routes = Routes(federation)
    lines = [
        "# Mosquitto's acl_file. A user is the name in a certificate (use_identity_as_username).",
        "# Each client asks and is answered under its own name",
        f"pattern write {routes.request('%u', '+')}",
        f"pattern read {routes.answer('%u', '+')}",
        f"pattern read {routes.bridge_left}",
    ]
    for bridge in bridges:
        lines += [
            "",
            f"user {bridge}",
            f"topic read {routes.all_requests}",
            f"topic write {routes.answer('+', '+')}",
            f"topic write {routes.bridge_left}",
        ]
    return "\n".join(lines)
