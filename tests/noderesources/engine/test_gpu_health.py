import msgspec

from koordui.core.capabilities import NEWEST_RELEASE
from noderesources.engine.gpus import GpuCard, gpu_inventory, health_note
from noderesources.engine.inputs import build_inputs
from noderesources.engine.records import DEVICE, MAX_MESSAGE, MAX_REASON, DeviceInfo
from tests.noderesources.engine.builders import node


def card(*conditions, health=False):
    cards = [{"type": "gpu", "minor": 0, "health": health, "conditions": conditions}]
    device = DEVICE.read({"metadata": {"name": "n"}, "spec": {"devices": cards}})
    return gpu_inventory(build_inputs(node(), device=device), device, NEWEST_RELEASE).cards[0]


def condition(reason="Xid48", message="ECC error", **fields):
    return {"type": "Healthy", "status": "False", "reason": reason, "message": message} | fields


def test_only_a_failed_health_condition_of_an_unhealthy_card_is_a_cause():
    assert card(condition("Other", type="Cooled"), condition()).cause == "Xid48: ECC error"
    assert card(condition(status="True")).cause == card(condition(), health=True).cause == card().cause == ""


def test_the_text_is_one_bounded_line():
    assert card(condition(message="a\n\x1b[2J\0b\u202e")).message == "a [2J b"
    long = card(condition("r" * 1000, "m" * 30_000))
    assert (long.reason, long.message) == ("r" * (MAX_REASON - 1) + "…", "m" * (MAX_MESSAGE - 1) + "…")


def test_cards_stored_by_the_first_release_decode():
    assert msgspec.json.decode('{"type":"gpu","minor":0}', type=DeviceInfo).reason == ""
    stored = '{"minor":0,"id":"","healthy":false,"memory":0,"core":0,"allocated_memory":0,"allocated_core":0,"pods":{}}'
    assert msgspec.json.decode(stored, type=GpuCard).cause == ""


def test_the_note_gives_the_cause_or_says_that_there_is_none():
    assert health_note(card(condition())) == "GPU card 0 is unhealthy (Xid48: ECC error)."
    assert health_note(card()) == "GPU card 0 is unhealthy. Its Device does not say why."
