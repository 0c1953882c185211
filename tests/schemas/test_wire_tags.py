"""The released runs hold only some kinds of event, so this pins the tags of all."""

from typing import get_args, get_type_hints

from dppfl.schemas.wire.envelope import Body

RELEASED = """
    Heartbeat MemberKey Announcement Ready Decline Receipts Upload SumRequest MaskSum NewModel
    NewMoments Entry Genesis Open Group Regroup Seal Skip Commit Halt Abandon Amend Retime Stop
    Enrol Revoke
"""


def test_every_released_tag_is_still_read():
    configs = [kind.__struct_config__ for kind in get_args(get_type_hints(Body)["payload"])]
    assert {(c.tag_field, c.tag) for c in configs} >= {("type", tag) for tag in RELEASED.split()}
