import pytest

from engine.stages import STAGES
from guards.errors import InputError
from guards.kit import find_track
from recipes.loader import load_recipe


def load_text(tmp_path, track, text):
    path = tmp_path / "custom.toml"
    path.write_bytes(text.encode())
    return load_recipe(path, track, STAGES)


def format_car_recipe(text):
    return f'[classes.Car]\nsource = "m"\nstages = [{text}]'


def test_recipe_with_bom_and_crlf_is_loaded_with_defaults(tmp_path, track):
    recipe = load_text(
        tmp_path,
        track,
        '\ufeffbase = "v22"\r\n[classes.person]\r\nstages = [{ op = "resize", length = 2 }]\r\n',
    )
    assert (recipe.name, recipe.base, list(recipe.parts)) == ("custom", "v22", ["Person"])
    assert recipe.parts["Person"].steps[0].to_dict() == {
        "op": "resize",
        "length": 2,
        "width": 1,
        "height": 1,
        "dz": 0,
        "about": "centre",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('bsae = "v1"', "bsae: unknown key. Did you mean 'base'?"),
        ('base = "v1"\nclasses.Car.source = ""', "classes.Car.source: '' is invalid"),
        ("base = 22", "base: 22 is invalid"),
        ('[classes.Persn]\nsource = "m"', "classes.Persn: not a class of toy. Did you mean 'Person'?"),
        ('[classes.Car]\nsorce = "m"', "classes.Car.sorce: unknown key. Did you mean 'source'?"),
        ('[classes.Car]\nsource = "m"\nbase = "v1"', "classes.Car.base: unknown key. Move it above"),
        ('[classes.Car]\nsource = "m"\n[classes.car]\nsource = "m"', "Car is named twice"),
        ('[classes.Car]\nsource = "m"\nbest = true', "classes.Car: give either"),
        ("[classes.Car]", "classes.Car: give either"),
        ("[tracks.lumpy]", "tracks.lumpy: unknown key. Did you mean 'lumpi'?"),
        (
            format_car_recipe('{ op = "recenter" }'),
            "classes.Car.stages[0].op: 'recenter' is not a stage. Did you mean 'recentre'?",
        ),
        (format_car_recipe('{ op = "affine" }'), "'affine' is a stage for frames"),
        (format_car_recipe("{ beta = 1 }"), "stages[0]: there is no `op`"),
        (format_car_recipe('"rescale"'), "stages[0]: 'rescale' is invalid"),
        (
            format_car_recipe('{ op = "resize", lenght = 2 }'),
            "stages[0].lenght: unknown key. Did you mean 'length'?",
        ),
        (
            format_car_recipe('{ op = "resize", length = "2" }'),
            "stages[0].length: '2' is invalid. Expected `float`, got `str`",
        ),
        (format_car_recipe('{ op = "resize", length = true }'), "stages[0].length: True is invalid"),
        (format_car_recipe('{ op = "resize", length = 0 }'), "stages[0].length: 0 is invalid"),
        (format_car_recipe('{ op = "resize", dz = nan }'), "stages[0].dz: nan is invalid"),
        (format_car_recipe('{ op = "rerank" }'), "stages[0].beta: missing"),
        (format_car_recipe('{ op = "resize", about = "top" }'), "Choose from: centre, bottom"),
        ("[classes.Car\n", "is not valid TOML"),
    ],
)
def test_errors_name_the_file_and_the_key(tmp_path, track, text, message):
    with pytest.raises(InputError) as raised:
        load_text(tmp_path, track, text)
    assert message in str(raised.value)
    assert str(raised.value).startswith(str(tmp_path / "custom.toml"))


def test_unknown_recipe_name_suggests_shipped_recipe(track):
    with pytest.raises(InputError, match="Did you mean 'final'"):
        load_recipe("finale", track, STAGES)


def test_paper_recipe_has_box_stages_only_on_lumpi():
    lumpi, v2x = (load_recipe("paper", find_track(name), STAGES).parts for name in ("lumpi", "v2x-real"))
    assert all(part.steps for part in lumpi.values())
    assert [name for name, part in v2x.items() if part.steps] == ["frames"]
    assert list(v2x) == ["vehicle", "pedestrian", "truck", "frames"]


def test_recipe_inherits_unspecified_parts_through_extends(tmp_path):
    lumpi = find_track("lumpi")
    paper, recommended = (load_recipe(name, lumpi, STAGES).parts for name in ("paper", "recommended"))
    assert [part for part in paper if paper[part] != recommended[part]] == ["frames"]
    assert [step.op for step in recommended["frames"].steps] == ["match"]
    assert paper["frames"].steps[-1].to_dict() == {"op": "affine", "reference": "real", "alpha": 0.9}

    custom = load_text(tmp_path, lumpi, 'extends = "recommended"\n' + format_car_recipe("")).parts
    assert [part for part in custom if custom[part] != recommended[part]] == ["Car"]
    assert recommended["Bus"].location == "recipe 'recommended', extending 'paper': tracks.lumpi.classes.Bus"
    assert load_text(tmp_path, lumpi, 'extends = "final"').fallback == "paper"
    for text, message in [
        ('extends = "papr"', "Did you mean 'paper'"),
        ('extends = "paper"\nbase = "v1"', "Keep one"),
    ]:
        with pytest.raises(InputError, match=message):
            load_text(tmp_path, lumpi, text)
