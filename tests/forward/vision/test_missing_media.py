"""No multimodal model trains on placeholders that have nothing to fill them."""

import pytest
import torch
import transformers

import rope_patch

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT, TOWER = {**SIZES, "vocab_size": 32, "num_key_value_heads": 2}, {**SIZES, "image_size": 8, "patch_size": 4}
IMAGE, VIDEO, AUDIO = 9, 10, 11
pytestmark = pytest.mark.stacks


def with_images_and_videos():
    config = transformers.VideoLlavaConfig(
        vision_config=TOWER, text_config=TEXT, image_token_index=IMAGE, video_token_index=VIDEO, vision_feature_layer=-1
    )
    return transformers.VideoLlavaForConditionalGeneration(config).train()


def with_audio():
    tower = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
    config = transformers.Qwen2AudioConfig(audio_config=tower, text_config=TEXT, audio_token_index=AUDIO)
    return transformers.Qwen2AudioForConditionalGeneration(config).train()


def rows(*tokens):
    return torch.tensor([[5] * (len(tokens) + 2), [1, *tokens, 6]])


@pytest.mark.parametrize(
    ("build", "token", "kind"),
    [(with_images_and_videos, IMAGE, "image"), (with_images_and_videos, VIDEO, "video"), (with_audio, AUDIO, "audio")],
)
def test_training_is_refused_and_the_way_out_works(build, token, kind):
    model, ids = build(), rows(token, token)
    expected = model(input_ids=ids).logits
    rope_patch.apply()
    with pytest.raises(rope_patch.RopePatchError, match=f"Row 1 has {kind} placeholders.*skip=..missing_media"):
        model(input_ids=ids)
    rope_patch.apply(skip=["missing_media"])
    torch.testing.assert_close(model(input_ids=ids).logits, expected)


def test_images_do_not_stand_in_for_a_lost_video():
    model, pixels = with_images_and_videos(), torch.randn(1, 3, 8, 8)
    rope_patch.apply()
    model(input_ids=rows(*[IMAGE] * 4), pixel_values_images=pixels)
    with pytest.raises(rope_patch.RopePatchError, match="Row 1 has video placeholders"):
        model(input_ids=rows(*[IMAGE] * 4, VIDEO), pixel_values_images=pixels)


def test_a_subclass_may_supply_the_pixels_itself():
    class WithItsOwnImage(transformers.VideoLlavaForConditionalGeneration):
        def forward(self, input_ids):
            return super().forward(input_ids, pixel_values_images=torch.ones(1, 3, 8, 8))

    model, ids = WithItsOwnImage(with_images_and_videos().config).train(), rows(*[IMAGE] * 4)
    expected = model(ids).logits
    rope_patch.apply()
    torch.testing.assert_close(model(ids).logits, expected)


def test_evaluation_masked_placeholders_and_embeddings_run_as_unpatched():
    model, ids = with_images_and_videos(), rows(IMAGE, IMAGE)

    def run():
        masked = model.train()(input_ids=ids, attention_mask=(ids != IMAGE).long()).logits[ids != IMAGE]
        embedded = model(inputs_embeds=model.get_input_embeddings()(ids)).logits
        return masked, embedded, model.eval()(input_ids=ids).logits

    expected = run()
    rope_patch.apply()
    torch.testing.assert_close(run(), expected)
