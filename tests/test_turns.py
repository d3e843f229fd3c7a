"""`expand_turns` on the forms that conversations come in."""

import io
import random

import datasets
import pytest
from PIL import Image

from rope_patch import RopePatchError, expand_turns

COLUMN = "rope_patch_conversation"
PLACEHOLDER = {"type": "image"}


def message(role, content="words", **more):
    return {"role": role, "content": content, **more}


def parts(role, *media):
    return message(role, [*media, {"type": "text", "text": "words"}])


def table(*conversations, **columns):
    return datasets.Dataset.from_dict({"messages": list(conversations), **columns})


def jpeg(shade):
    Image.effect_noise((8, 8), 50 + shade).save(file := io.BytesIO(), "JPEG")
    return {"bytes": file.getvalue(), "path": None}


CHAT = [message("system"), message("user", "a"), message("assistant", "b"), message("user"), message("assistant")]


def test_every_assistant_message_after_a_users_is_trained_once_after_all_that_precedes_it():
    draw, roles = random.Random(0), ["system", "user", "assistant", "assistant", "tool"]
    chats = [[message(draw.choice(roles), f"{n}.{i}") for i in range(draw.randrange(9))] for n in range(150)]
    expanded = expand_turns(table(*chats, number=range(150))).to_list()
    for number, chat in enumerate(chats):
        own = [row for row in expanded if row["number"] == number]
        first_user = next((i for i, item in enumerate(chat) if item["role"] == "user"), len(chat))
        answers = [item for item in chat[first_user:] if item["role"] == "assistant"]
        assert [item for row in own for item in row["completion"]] == answers
        for row in own:
            whole = row["prompt"] + row["completion"]
            assert whole == chat[: len(whole)]
            assert row["prompt"][-1]["role"] != "assistant"
    names = {(row["number"], row[COLUMN]) for row in expanded}
    assert len(names) == len(dict(names)) == len({name for _, name in names})


@pytest.mark.parametrize("mixed_types", [{}, {"on_mixed_types": "use_json"}], ids=["structs", "json"])
def test_tool_calls_reasoning_and_other_columns_are_kept(mixed_types):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    chat = [
        message("user"), message("assistant", "", reasoning_content="hmm", tool_calls=[call]), message("tool", "2"),
        message("assistant", "It is 2."), message("user", "thanks"),
    ]  # fmt: skip
    row = {"messages": chat, "tools": [{"name": "add"}], "prompt": "a copy of the first question"}
    dataset = datasets.Dataset.from_list([row], **mixed_types)
    stored, (first, second) = dataset[0]["messages"], expand_turns(dataset)
    assert (first["prompt"], first["completion"]) == (stored[:1], stored[1:2])
    assert (second["prompt"], second["completion"]) == (stored[:3], stored[3:4])
    assert first["completion"][0]["tool_calls"] == [call] and second["tools"] == row["tools"]
    assert set(first) == {"prompt", "completion", "tools", COLUMN}


def test_a_row_gets_the_images_of_its_prompt_with_their_bytes_unchanged():
    answer, images = parts("assistant"), [jpeg(shade) for shade in range(3)]
    chat = [parts("user"), answer, parts("user", PLACEHOLDER, PLACEHOLDER), answer, parts("user", PLACEHOLDER), answer]
    without_placeholders = [parts("user"), answer] * 2
    dataset = table(chat, without_placeholders, images=[images, images[:1]])
    expanded = expand_turns(dataset.cast_column("images", datasets.List(datasets.Image())))
    assert expanded.data["images"].to_pylist() == [[], images[:2], images, images[:1], images[:1]]
    assert isinstance(expanded[1]["images"][0], Image.Image)


def test_a_single_image_column_and_images_in_the_messages():
    answer, inline = parts("assistant"), {"type": "image", "image": "cat.png"}
    chat = [parts("user", inline), answer, parts("user", PLACEHOLDER), answer]
    first, second = expand_turns(table(chat, image=["dog.png"]))
    assert (first["image"], second["image"]) == (None, "dog.png")
    assert first["prompt"][0]["content"][0]["image"] == "cat.png"


@pytest.mark.parametrize("knows_its_columns", [True, False])
def test_a_stream_gives_the_same_rows(knows_its_columns):
    dataset = table(CHAT, CHAT[:3])
    stream = dataset.to_iterable_dataset()
    streamed = list(expand_turns(stream if knows_its_columns else stream.map(lambda row: row)))
    assert [row.pop(COLUMN) for row in streamed] == ["stream-0", "stream-0", "stream-1"]
    assert streamed == expand_turns(dataset).remove_columns(COLUMN).to_list()


def test_the_splits_of_a_dict_name_their_conversations_apart():
    splits = expand_turns(datasets.DatasetDict(train=table(CHAT), test=table(CHAT[:3])))
    assert isinstance(splits, datasets.DatasetDict) and splits.num_rows == {"train": 2, "test": 1}
    assert splits["train"][0][COLUMN] != splits["test"][0][COLUMN]


@pytest.mark.parametrize(
    ("dataset", "words"),
    [
        (lambda: [{"messages": CHAT}], "Dataset.from_list"),
        (lambda: table(CHAT).rename_column("messages", "conversations"), "maybe_convert_to_chatml"),
        (lambda: table(CHAT, input_ids=[[1]]), "before tokenising"),
        (lambda: table("some text"), "Row 0 of the dataset: 'messages' must be a list"),
        (lambda: table(CHAT[:2]), "No conversation"),
        (lambda: table(CHAT).with_transform(dict), "with_transform"),
        (lambda: table([parts("user", PLACEHOLDER), parts("assistant")], images=[["a", "b"]]), "1 image placeholders"),
    ],
)
def test_what_cannot_be_expanded_is_refused(dataset, words):
    with pytest.raises(RopePatchError, match=words):
        expand_turns(dataset())


@pytest.mark.parametrize(
    ("conversation", "cause"),
    [
        ([message("human"), message("gpt")], r"Row 1 .* roles \['gpt', 'human'\]"),
        ([message("user"), message("model")], r"Row 1 .* roles \['model'\]"),
    ],
)
def test_a_conversation_with_other_names_for_the_roles_is_not_lost(conversation, cause):
    with pytest.raises(RopePatchError, match=cause):
        expand_turns(table(CHAT, conversation))


def test_an_image_in_an_answer_is_refused_with_its_row():
    with pytest.raises(RopePatchError, match=r"Row 0 .* cannot hold an image"):
        expand_turns(table([parts("user"), parts("assistant", PLACEHOLDER)]))
