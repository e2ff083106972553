import pytest

from permutile.cli.parsing import parse_bytes, parse_integers, parse_shape, parse_sizes
from permutile.errors import ArgumentError


@pytest.mark.parametrize(
    "text",
    ["2,0,1", "2 0 1", "(2, 0, 1)", "[2, 0, 1]", "[2 0 1]", " 2 , 0 ,1, ", "'2,0,1'", "+2,00,1", "2\t0\xa01"],
)
def test_spellings_of_a_list(text):
    assert parse_integers(text, "--axes") == (2, 0, 1)


@pytest.mark.parametrize(
    ("text", "values"),
    [("", ()), ("()", ()), ("(0,)", (0,)), ("-1,0,-2", (-1, 0, -2)), ("\N{MINUS SIGN}1 0", (-1, 0))],
)
def test_short_and_negative_lists(text, values):
    assert parse_integers(text, "--axes") == values


@pytest.mark.parametrize("text", ["2,,1", "0.5,1", "a,b", "(1,0", "1-0", ",", "1_0", "(", "9" * 5000])
def test_what_is_not_a_list(text):
    with pytest.raises(ArgumentError, match=r"--axes .* is not a list of integers"):
        parse_integers(text, "--axes")


@pytest.mark.parametrize("text", ["1080x1920x3", "1080 X 1920 X 3", "(1080, 1920, 3)"])
def test_spellings_of_a_shape(text):
    assert parse_shape(text) == (1080, 1920, 3)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("256MiB", 256 << 20),
        ("256 mib", 256 << 20),
        ("256M", 256 << 20),
        ("256Mi", 256 << 20),
        ("256MB", 256_000_000),
        ("1.5g", 3 << 29),
        (".5GiB", 1 << 29),
        ("64kB", 64_000),
        ("1TiB", 1 << 40),
        ("4096", 4096),
        ("4096B", 4096),
        ("1e9", 10**9),
    ],
)
def test_spellings_of_a_size(text, size):
    assert parse_bytes(text, "--memory") == size


@pytest.mark.parametrize("text", ["", "GiB", "-1G", "1,5G", "1XB", "nan", "inf", "50%", "1 G B"])
def test_what_is_not_a_size(text):
    with pytest.raises(ArgumentError, match=r"--memory .* is not a size"):
        parse_bytes(text, "--memory")


def test_sizes_of_a_pattern():
    assert parse_sizes(["h=16,", "w = 4,c=3"]) == {"h": 16, "w": 4, "c": 3}
    for items, cause in [(["h"], "NAME=SIZE"), (["h=1.5"], "NAME=SIZE"), (["h=2", "h=3"], "twice")]:
        with pytest.raises(ArgumentError, match=cause):
            parse_sizes(items)
