"""When a watch runs the model again, and when it repeats its last answer."""

import numpy as np
import pytest

import llamavision as lv
from llamavision._media.scene_changes import ChangeDetector
from tests.api.test_watch import BRIEF
from tests.media.scenes import Display, exposed, resized, still_scene, time_of_day, written
from tests.media.videos import with_noise, write_video
from tests.pictures import CAT, COFFEE, plain

WALL = np.asarray(plain((90, 100, 80), (320, 180)))
OUTLINED = {"stroke_width": 2, "stroke_fill": "black"}


def asked(model, frames, **options):
    return [not seen.reused for seen in model.watch(frames, "?", live=False, **BRIEF | options)]


@pytest.mark.parametrize(("step", "sigma"), [(1, 3), (1, 15), (3, 10)])
def test_noise_is_no_change(tiny, step, sigma):
    scene = lv.read_image(COFFEE)[::step, ::step]
    fresh = sum(asked(tiny, (with_noise(scene, seed, sigma) for seed in range(30))))
    assert 1 <= fresh <= 3
    assert tiny.stats.tiles_encoded == fresh


def test_compression_is_no_change(tiny, tmp_path):
    scene = lv.read_image(COFFEE)[::2, ::2]
    video = write_video(tmp_path / "still.mp4", [with_noise(scene, seed) for seed in range(40)])
    assert sum(asked(tiny, video, every=0)) <= 4


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize("shape", [(0.1, 0.1), (0.5, 0.02)])
def test_an_object_of_one_percent_is_noticed(tiny, step, shape):
    scene = lv.read_image(COFFEE)[::step, ::step]
    height, width = (int(side * share) for side, share in zip(scene.shape, shape, strict=False))
    for seed in range(4):
        top, left = np.random.default_rng(seed).integers(0, [len(scene) - height, scene.shape[1] - width])
        entered = scene.copy()
        entered[top : top + height, left : left + width] = (60, 90, 130)
        frames = [with_noise(frame, n, 4) for n, frame in enumerate([scene, scene, entered, entered])]
        assert asked(tiny, frames) == [True, False, True, False]


def test_slow_drift_adds_up(tiny):
    fresh = asked(tiny, [plain((level, 100, 100)) for level in range(100, 130)])
    assert np.flatnonzero(fresh).tolist() == [0, 11, 22]


def test_a_new_size_is_a_change_and_reuse_can_be_turned_off(tiny):
    assert asked(tiny, [plain("red", (64, 64)), plain("red", (65, 64)), plain("red", (1, 1))]) == [True] * 3
    assert asked(tiny, [plain("red")] * 3, reuse=False) == [True] * 3


def test_a_reused_answer_is_the_last_one_with_the_new_frame(tiny):
    frames = [np.asarray(plain((level, 0, 0))) for level in (0, 200, 201)]
    first, second, third = tiny.watch(frames, "?", **BRIEF)
    assert third.reply is second.reply is not first.reply
    assert (third.frame == frames[2]).all()


def noticed(frames, times=None, ignored=()):
    """Which frames need an answer from a model that sees 512 x 512 pixels, as SmolVLM does."""
    detector, frames = ChangeDetector(lambda _: (512, 512), ignored), list(frames)
    return list(map(detector.needs_answer, frames, range(len(frames)) if times is None else times))


def test_a_reading_is_read_again_when_it_changes(smolvlm):
    scene = np.asarray(plain((40, 40, 40), (1920, 1080)))
    frames = [written(scene, f"Temp {number}", (800, 500), 64) for number in (36, 36, 98)]
    seen = list(smolvlm.watch(frames, "What number is shown?", max_tokens=12))
    assert [one.reused for one in seen] == [False, True, False]
    assert "36" in seen[1].reply.text
    assert "98" in seen[2].reply.text


def test_frames_are_compared_at_the_models_own_resolution(load_tiny):
    before, after = np.full((2, 1024, 1024, 3), 100, np.uint8)
    after[500:503, 500:503] = 200
    model = load_tiny("qwen2-vl")
    assert asked(model, [before, after], detail=4) == [True, False]
    assert asked(model, [before, after], detail=1024) == [True, True]


@pytest.mark.parametrize("seed", range(12))
def test_one_digit_is_noticed_through_noise_compression_and_exposure(seed):
    rng = np.random.default_rng(seed)
    display = Display.random(rng, [CAT, COFFEE], smallest=0.03)
    frames = [display.frame(0), display.frame(1, 1.04), display.with_one_digit_changed(rng).frame(2, 0.97)]
    assert noticed(frames) == [True, False, True]


@pytest.mark.parametrize("ink", [(255, 255, 255), (120, 130, 110), (190, 50, 80)])
def test_a_digit_that_fills_the_region_is_not_taken_for_noise(ink):
    """The last ink is as bright as the wall, and differs only in colour."""
    frames = [written(WALL[:48, :40], digit, (4, -4), 48, ink) for digit in "8891"]
    assert noticed(map(exposed, frames, range(4))) == [True, False, True, True]


@pytest.mark.parametrize(
    "drift",
    [lambda scene: scene * 0.85, lambda scene: scene * 1.2, lambda scene: scene + 18.0],
    ids=["darker", "brighter", "lifted"],
)
def test_exposure_is_no_change_even_under_an_overlay(drift):
    scene = lv.read_image(COFFEE)
    frames = [
        written(with_noise(one, n, 4), "Gate", (9, 9), 20) for n, one in enumerate([scene, drift(scene)])
    ]
    assert noticed(frames) == [True, False]


def test_a_light_that_goes_off_is_a_change():
    scene = lv.read_image(COFFEE)
    assert noticed([scene, exposed(scene, 0, 0.6)]) == [True, True]


def test_an_answer_is_reused_for_a_minute_at_most(tiny):
    assert np.flatnonzero(asked(tiny, [plain("red")] * 130)).tolist() == [0, 60, 120]


@pytest.mark.parametrize("corner", [(6, 4), (90, 156)])
def test_a_clock_stops_counting_at_its_second_tick(corner):
    assert noticed(still_scene(WALL, range(20), corner=corner, size=18)) == [True, True] + [False] * 18


@pytest.mark.parametrize(
    ("every", "style"),
    [(1, {"clock": lambda time: f"{int(time) + 1000}"}), (1.3, OUTLINED), (0.5, OUTLINED), (3, OUTLINED)],
)
def test_any_clock_stops_counting_within_a_minute(every, style):
    times = np.arange(0, 130, every)
    frames = still_scene(resized(CAT, (320, 180)), times, corner=(6, 4), size=14, **style)
    assert np.array(noticed(frames, times))[times >= 60].mean() <= 0.1


def test_a_reading_beside_a_clock_is_still_noticed():
    def overlay(time):
        return f"{time_of_day(time)}  Temp {36 if time < 25 else 38}"

    fresh = noticed(still_scene(WALL, range(30), corner=(6, 4), size=18, clock=overlay))
    assert np.flatnonzero(fresh).tolist() == [0, 1, 25]


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize("kind", ["wandering", "blinking"])
def test_a_reading_that_changes_in_every_frame_is_not_taken_for_a_clock(kind, every):
    steps = np.random.default_rng(0).integers(1, 10, 90) if kind == "wandering" else [5] * 90
    frames = [written(WALL, f"Temp: 3{digit}", (6, 4), 18) for digit in np.cumsum(steps) % 10]
    assert all(noticed(frames, range(0, 90 * every, every)))


def test_a_clock_in_the_middle_is_part_of_the_scene():
    assert all(noticed(still_scene(WALL, range(30), corner=(60, 80), size=18)))


def test_the_value_at_which_a_timer_stops_is_noticed():
    frames = still_scene(
        WALL, range(12), corner=(6, 4), size=18, clock=lambda time: time_of_day(min(time, 5))
    )
    assert np.flatnonzero(noticed(frames)).tolist() == [0, 1, 7]


@pytest.mark.parametrize("region", [None, (20, 10, 96, 64)])
@pytest.mark.parametrize(
    "ignore", [(30, 20, 50, 40), [(0, 0, 2, 2), lv.Box("tree", 30, 20, 50, 40)], np.array([[30, 20, 50, 40]])]
)
def test_changes_in_an_ignored_box_do_not_count_and_the_model_still_sees_it(tiny, ignore, region):
    frames = np.full((3, 64, 96, 3), 100, np.uint8)
    frames[1:, 20:40, 30:50] = frames[2, 20:40, 70:90] = 255
    seen = list(tiny.watch(frames, "?", ignore=ignore, region=region, **BRIEF))
    assert [one.reused for one in seen] == [False, True, False]
    assert (seen[2].frame == 255).sum() == (frames[2] == 255).sum()


def test_what_goes_on_in_a_large_ignored_box_hides_nothing_else():
    frames = [written(WALL, digit, (280, 80), 18, (130, 140, 120)).copy() for digit in "889"]
    for seed, frame in enumerate(frames):
        frame[:, :250] = with_noise(frame[:, :250], seed, 80)
    assert noticed(frames, ignored=[(0, 0, 250, 180)]) == [True, False, True]


def test_a_lamp_that_fills_the_region_is_not_taken_for_exposure(tiny):
    frames = np.full((3, 200, 200, 3), 150, np.uint8)
    frames[1] = 170
    frames[2, :60, :60] = 175
    assert asked(tiny, frames, region=(0, 0, 60, 60)) == [True, False, True]
