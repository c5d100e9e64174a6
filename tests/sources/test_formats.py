"""The contract that every entry of the table of formats keeps."""

import copy
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from vlm_hf.errors import UserError
from vlm_hf.sources import FORMATS

# Each sample holds two examples, with the answers "one" and "two".
SAMPLES = {
    "coco_captions": [
        {
            "images": [{"id": 7, "file_name": "a.jpg"}],
            "annotations": [{"id": 1, "image_id": 7, "caption": "one"}, {"id": 2, "image_id": 7, "caption": "two"}],
        }
    ],
    "caption_table": [{"image_url": "http://localhost/a.jpg", "caption": text} for text in ("one", "two")],
    "llava": [
        {
            "id": text,
            "image": "a.jpg",
            "conversations": [{"from": "human", "value": "<image>\nQ"}, {"from": "gpt", "value": text}],
        }
        for text in ("one", "two")
    ],
    "messages": [
        {
            "images": ["a.jpg"],
            "messages": [
                {"role": "user", "content": [{"type": "image", "text": None}, {"type": "text", "text": "Q"}]},
                {"role": "assistant", "content": [{"type": "text", "text": text}]},
            ],
        }
        for text in ("one", "two")
    ],
    "oasst": [
        {"message_id": key, "parent_id": parent, "role": role, "text": text, "lang": "en", "rank": 0, "deleted": False}
        for key, parent, role, text in [
            ("a", None, "prompter", "Q"),
            ("b", "a", "assistant", "one"),
            ("c", "b", "prompter", "Q"),
            ("d", "c", "assistant", "two"),
        ]
    ],
}


def assert_well_formed(records):
    for record in records:
        assert record.threads and record.id.encode()
        assert all(isinstance(image, bytes) or image.startswith(("/", "http")) for image in record.images)
        for thread in record.threads:
            assert thread.id.encode() and thread.turns[-1].learn
            assert sum(len(turn.images_at) for turn in thread.turns) == len(record.images)
            for turn in thread.turns:
                assert turn.answer.encode() and turn.answer == turn.answer.strip()
                assert list(turn.images_at) == sorted(turn.images_at)
                assert all(0 <= offset <= len(turn.prompt) for offset in turn.images_at)


@pytest.mark.parametrize("suffix", ["json", "jsonl", "jsonl.gz", "pkl", "parquet"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_detected_and_read_from_every_container(load, name, suffix):
    records, dropped = load(f"data.{suffix}", SAMPLES[name])
    assert_well_formed(records)
    threads = [thread for record in records for thread in record.threads]
    assert [thread.turns[-1].answer for thread in threads] == ["one", "two"]
    assert len({thread.id for thread in threads}) == 2
    assert (records, dropped) == (load("named.json", SAMPLES[name], format=name)[0], [])


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


ODD_VALUES = st.recursive(
    st.sampled_from([None, True, -1, 1.5, float("nan"), float("inf"), 10**50, "", " ", "\ud83d", "\0", "<image>", "a"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["path", "bytes", "type", "url", "role", "replies"]), inner, max_size=2)
    ),
    max_leaves=3,
)


@pytest.mark.parametrize("name", FORMATS)
@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_wrong_value_is_dropped_or_explained(load, name, data):
    rows = copy.deepcopy(SAMPLES[name])
    holder, key = data.draw(st.sampled_from(list(slots(rows))))
    holder[key] = data.draw(ODD_VALUES)
    try:
        records, dropped = load("data.json", rows)
    except UserError as error:
        assert "data.json" in str(error)
        return
    assert_well_formed(records)
    assert all(f"{item.id}{item.detail}".encode() for item in dropped)
    assert sum(len(record.threads) for record in records) + len(dropped) >= 2


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        (SAMPLES["llava"], {"format": "lava"}, "Did you mean 'llava'"),
        (SAMPLES["llava"], {"format": "oasst"}, "oasst needs `message_id`"),
        (SAMPLES["llava"], {"split_turn": True}, "Did you mean 'split_turns'"),
        (SAMPLES["llava"], {"max_rank": 1}, "unknown option 'max_rank'.*options of llava"),
        (SAMPLES["llava"], {"split_turns": "perhaps"}, "`split_turns` cannot be 'perhaps'"),
        ([SAMPLES["llava"][0] | {"caption": "x"}], {}, "caption_table and llava. Set `format`"),
        ([{"photo": "a.jpg", "words": "x"}], {}, r"\['photo', 'words'\] fit no format.*image_column"),
        ([], {}, "no records"),
        ([1, 2], {}, "record 1: the record is of type int"),
    ],
)
def test_doubt_and_unknown_settings_are_errors(load, rows, keys, message):
    with pytest.raises(UserError, match=f"data.json: .*{message}"):
        load("data.json", rows, **keys)


def test_importing_the_readers_is_light():
    code = "import sys, vlm_hf.sources; sys.exit(bool({'torch', 'datasets', 'pyarrow'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], check=True)
