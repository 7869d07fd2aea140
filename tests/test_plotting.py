import io
import sys
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure

import psd
from psd import plotting

HISTORY = {"step": [1, 2], "seconds": [0.5, 0.75], "loss": [3.0, 2.0], "validation_loss": [4, 5]}


@pytest.fixture
def ax():
    return Figure().subplots()


def drawn_texts(ax):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.StringIO(), format="svg")
    texts = ElementTree.fromstring(svg.getvalue()).iterfind(".//{*}text")
    return {"".join(text.itertext()).lstrip("\N{ZERO WIDTH SPACE}") for text in texts}


def grey(ax):
    """The picture, with 9 in the gaps, which are tinted."""
    red, _, blue = np.moveaxis(ax.images[-1].get_array().data, -1, 0)
    return np.where(red == blue, red, 9)


def test_a_curve_is_the_runs_history(ax):
    run = psd.fit(lambda w, *_: (w @ w, 2 * w), params=np.ones(2), steps=4)
    assert plotting.learning_curves(run, ax=ax) is ax
    assert ax.lines[0].get_xydata().T.tolist() == [[1, 2, 3, 4], run.history["loss"]]
    assert ax.get_legend() is None


def test_curves_by_wall_time_add_up_in_one_legend(ax):
    plotting.learning_curves({"a": HISTORY}, "validation_loss", x="seconds", ax=ax)
    plotting.learning_curves(HISTORY, "validation_loss", x="seconds", ax=ax, label="b", color="k")
    assert ax.lines[0].get_xydata().tolist() == [[0.5, 4], [0.75, 5]]
    assert ax.lines[1].get_color() == "k"
    assert {"a", "b", "training time (seconds)", "validation loss"} <= drawn_texts(ax)


def test_a_curve_of_one_point_can_be_seen(ax):
    assert plotting.learning_curves({"step": [1], "loss": [2]}, ax=ax).lines[0].get_marker() == "o"


NAMES = ["_baseline", "$5 or $6", r"$\nonsense{$", r"a\$b", "<b>&", 0.01]


@pytest.mark.parametrize("parses_math", [True, False])
def test_users_labels_stay_text(ax, parses_math):
    history = HISTORY | {"$_cost_$": [1, 2]}
    with matplotlib.rc_context({"text.parse_math": parses_math}):
        plotting.learning_curves(dict.fromkeys(NAMES, history), "$_cost_$", ax=ax)
        assert {*map(str, NAMES), "$_cost_$"} <= drawn_texts(ax)
    ax.legend(loc="center")
    assert set(map(str, NAMES)) <= drawn_texts(ax)


def test_filters_are_upright_and_each_at_full_contrast(ax, xp):
    weight = np.zeros((3, 2, 2, 1))
    weight[0, 0, 1], weight[2, 1, 0] = 5, -0.1
    expected = [
        [0.5, 1.0, 9, 0.5, 0.5],
        [0.5, 0.5, 9, 0.5, 0.5],
        [9.0, 9.0, 9, 9.0, 9.0],
        [0.5, 0.5, 9, 9.0, 9.0],
        [0.0, 0.5, 9, 9.0, 9.0],
    ]
    for given in xp.asarray(weight), {"0.weight": xp.asarray(weight.reshape(3, 4))}:
        np.testing.assert_array_equal(grey(plotting.filters(given, columns=2, ax=ax)), expected)


def test_three_channels_are_colour_and_others_a_row(ax):
    red = plotting.filters([[2, 0, -2]], (1, 1, 3), ax=ax).images[0].get_array()
    assert red.tolist() == [[[1, 0.5, 0]]]
    assert grey(plotting.filters([[[[-4, 2]]]], ax=ax)).tolist() == [[0, 9, 0.75]]


@pytest.mark.parametrize(
    ("x", "expected"),
    [([0.25, 0.5], [0.25, 0.5]), ([-1, 1], [0, 1]), (np.uint8([51, 255]), [0.2, 1])],
)
def test_samples_share_one_scale(ax, x, expected):
    assert grey(plotting.samples(np.reshape(x, (2, 1)), ax=ax))[0, ::2].tolist() == expected


@pytest.mark.parametrize(("count", "grid"), [(32, (4, 8)), (64, (8, 8)), (17, (4, 5))])
def test_a_grid_is_about_square_and_full_where_it_can_be(ax, count, grid):
    assert grey(plotting.samples(np.ones((count, 1)), ax=ax))[::2, ::2].shape == grid


def test_only_the_first_rows_are_read(ax):
    plotting.samples(np.broadcast_to(1, (10**9, 4)), limit=6, columns=6, ax=ax)
    assert (ax.get_title(), grey(ax).shape) == ("6 of 1,000,000,000 samples", (2, 17))


def test_the_sharp_step_levels_the_spectrum(ax, rng):
    left, right = (np.linalg.qr(rng.standard_normal((side, 4)))[0] for side in (9, 12))
    gradient = (left * [8, 4, 2, 1] @ right.T).reshape(9, 2, 2, 3)
    before, after, approximate = plotting.spectrum(gradient, rank=2, ax=ax).lines
    np.testing.assert_allclose(before.get_xydata().T, [[1, 2, 3, 4], [8, 4, 2, 1]])
    np.testing.assert_allclose(after.get_ydata(), [15] * 4)
    np.testing.assert_allclose(approximate.get_ydata(), [12, 12, 12, 6], rtol=1e-2)
    assert ax.get_yscale() == "log"


@pytest.mark.parametrize(
    ("function", "arguments", "cause"),
    [
        (plotting.learning_curves, {"runs": {}}, "runs is empty"),
        (plotting.learning_curves, {"runs": [1.0]}, "not float"),
        (plotting.learning_curves, {"runs": HISTORY, "y": "accuracy"}, "y must be one of 'step'"),
        (plotting.learning_curves, {"runs": HISTORY, "x": "time"}, "x must be one of"),
        (plotting.learning_curves, {"runs": HISTORY | {"loss": [1]}}, "has shape"),
        (plotting.learning_curves, {"runs": HISTORY, "ax": [1]}, "one matplotlib Axes"),
        (plotting.filters, {"weight": np.ones((2, 6))}, "give shape="),
        (plotting.filters, {"weight": np.ones((2, 6)), "shape": (2, 2)}, "does not fit"),
        (plotting.filters, {"weight": {"w": 1}}, r"one of the entries \['w'\]"),
        (plotting.filters, {"weight": [[np.nan]]}, "must be finite"),
        (plotting.samples, {"x": np.ones((1, 3, 4, 4)), "shape": (4, 4, 3)}, "does not fit"),
        (plotting.samples, {"x": np.ones(4)}, "rows or images"),
        (plotting.samples, {"x": [[1]], "columns": 0}, "columns must be"),
        (plotting.spectrum, {"gradient": [[np.inf, 1]]}, "must be finite"),
        (plotting.spectrum, {"gradient": np.zeros((2, 2))}, "is zero"),
        (plotting.spectrum, {"gradient": np.ones(2)}, "a matrix"),
    ],
)
def test_bad_input_is_refused_before_a_figure_is_made(monkeypatch, function, arguments, cause):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises((TypeError, ValueError), match=cause):
        function(**arguments)


def test_without_an_axes_each_call_makes_a_figure():
    from matplotlib import pyplot

    first, second = (plotting.samples([[1]]).figure for _ in range(2))
    assert first is not second
    assert pyplot.gcf() is second
    pyplot.close("all")


def test_without_matplotlib_the_error_has_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ModuleNotFoundError, match=r"install .matplotlib>="):
        plotting.samples([[1]])


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("draw", [psd.plotting.filters, psd.plotting.samples])
def test_square_images_in_pytorchs_order_give_the_same_picture(rng, draw, channels):
    x = rng.random((6, 5, 5, channels))
    ours, theirs = (draw(a, ax=Figure().subplots()) for a in (x, np.moveaxis(x, -1, 1)))
    np.testing.assert_array_equal(theirs.images[0].get_array(), ours.images[0].get_array())


def boxes(ax):
    """Each letter's left, bottom, right and top."""
    return np.array([path.get_extents().extents for path in ax.collections[0].get_paths()])


@pytest.mark.parametrize("shape", [(2, 2, 3), (2, 6)])
def test_a_logos_letters_are_as_tall_as_their_weights(ax, shape):
    weight = np.reshape([np.zeros((2, 3)), [[-3, 2, 1], [0, -0.5, -1]]], shape)
    plotting.logo({"weight": weight}, "ALE", unit=1, ax=ax)
    spans = [[0, 1], [1, 3], [-3, 0], [-0.5, 0], [-1.5, -0.5]]
    np.testing.assert_allclose(boxes(ax)[:, 1::2], spans, atol=1e-9)
    np.testing.assert_allclose(boxes(ax)[:, ::2].mean(axis=1), [1, 1, 1, 2, 2])
    assert ax.get_ylim()[0] <= -3 < 3 <= ax.get_ylim()[1]
    # Of these letters, only an A has a hole, and so a second outline.
    outlines = [sum(path.codes == path.MOVETO) for path in ax.collections[0].get_paths()]
    assert outlines == [1, 1, 2, 1, 1]


def test_a_logo_takes_any_letters_and_a_unit_that_is_zero(ax):
    assert len(boxes(plotting.logo(np.ones((1, 1, 5)), "$_\\ -", ax=ax))) == 5
    assert "hidden unit 0" in drawn_texts(plotting.logo(np.zeros((1, 4, 5)), "-ACGU", ax=ax))


def test_a_profile_is_a_units_row(ax):
    weight = np.arange(6).reshape(2, 3)
    plotting.profile({"0.weight": weight}, 1, x=[400, 450, 600], ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[400, 3], [450, 4], [600, 5]]
    names = ["$a$", "_b", r"$\frac"]
    plotting.profile(weight, x=names, ax=ax, label="_$1 to $2")
    assert {*names, "hidden unit 1", "_$1 to $2"} <= drawn_texts(ax)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (plotting.logo, (np.ones((2, 5, 21)), "-ACGT"), "alphabet of 5 letters"),
        (plotting.logo, (np.ones((2, 7)), "-ACGT"), "alphabet of 5 letters"),
        (plotting.logo, (np.ones((2, 4, 5)), "-ACGT", 2), "unit must be below 2"),
        (plotting.logo, (np.full((2, 4, 5), np.nan), "-ACGT"), "must be finite"),
        (plotting.profile, (np.ones((2, 4, 5)),), "logo or filters"),
        (plotting.profile, (np.ones(4),), "a row for each unit"),
    ],
)
def test_weights_that_do_not_fit_the_picture(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
