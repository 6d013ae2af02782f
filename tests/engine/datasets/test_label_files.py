import math

import numpy as np
import pytest

from engine.datasets import lumpi_labels
from engine.datasets.kitti_labels import read_kitti_labels, read_lidar_to_image
from engine.datasets.label_text import format_labels, parse_labels
from engine.datasets.lumpi_labels import format_label_csv, read_label_csv
from engine.geometry.points import SortedCloud
from engine.io.clouds import read_cloud
from engine.structures.labels import Labels
from guards.errors import InputError
from tests.engine.datasets.samples import CAR, LUMPI_HEADER, PEDESTRIAN, format_lumpi_row, to_label_rows

TEXT = f"{CAR}\n{PEDESTRIAN}\n"
CSV_ROWS = "\n".join(
    [format_lumpi_row(0.3), format_lumpi_row(0.7, 2, 0, x=-1.25), format_lumpi_row(0.3999, 3, 6), ""]
)
FULL_PRECISION_LABELS = Labels.from_arrays(
    np.random.default_rng(0).uniform(1e-7, 9, (2, 7)), ["Bus", "Person"], [4, 2**40]
)
# The camera looks along the LiDAR's x, from 0.3 m ahead of it and 0.1 m below.
CALIBRATION = "R0_rect: 1 0 0 0 1 0 0 0 1\nTr_velo_to_cam: 0 -1 0 0 0 0 -1 -0.1 1 0 0 -0.3\n"
KITTI_CAR = "Car 0 0 0 1 2 3 4 1.5 1.8 4.2 2 1.6 10 0.5\n"


@pytest.fixture
def write_file(tmp_path):
    def write_text(name, text):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write_text


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.replace(" ", "\t").strip(),
        "\n  " + TEXT.replace(" ", "   ").replace("\n", " \n\n"),
        "x y z length width height yaw class actor\n# checked\n" + TEXT,
        f"{CAR}.0 0.93 extra\n{PEDESTRIAN}",
    ],
)
def test_label_text_formatting_variants_parse_equally(text):
    assert to_label_rows(parse_labels(text.encode(), "a.txt")) == [
        (10.5, -2, -1, 4.4, 1.9, 1.6, 0.25, "Car", 7),
        (-3, 4, -1.2, 0.8, 0.7, 1.8, -1.5, "Pedestrian", 8),
    ]


@pytest.mark.parametrize("data", [b"", b"\r\n", b"\xef\xbb\xbf"])
def test_empty_label_file_is_an_empty_frame(data):
    assert parse_labels(data, "a.txt").box.shape == (0, 7)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1 2 3 4 5 6 Car", "the row has 7 of its 8"),
        ("1,2,3,4,5,6,0,Car", "the row has 1 of its 8"),
        ("1 nan 3 4 5 6 0 Car", "y is 'nan'"),
        ("1,5 2,5 3,5 4,5 5,5 6,5 0,5 Car", "x is '1,5'"),
        ("1 2 3 4 0 6 0 Car", "width is 0"),
        ("Car 1 2 3 4 5 6 0", "x is 'Car'"),
        ("1 2 3 4 5 6 0 0.9 Car", "the class is the number 0.9"),
        ("1 2 3 4 5 6 0 Fire truck", "the actor id is 'truck'"),
    ],
)
def test_invalid_first_label_row_is_reported_with_its_line(row, cause):
    with pytest.raises(InputError, match=f"a.txt, line 2: {cause}"):
        parse_labels(f"\n{row}\n{CAR}".encode(), "a.txt")


def test_written_labels_round_trip_exactly(write_file):
    assert to_label_rows(
        parse_labels(format_labels(FULL_PRECISION_LABELS, actors=True).encode(), "")
    ) == to_label_rows(FULL_PRECISION_LABELS)
    assert (
        format_labels(parse_labels(CAR.encode(), ""), actors=False) == "10.5 -2.0 -1.0 4.4 1.9 1.6 0.25 Car\n"
    )
    numbers = range(0, 20_000, 7)
    recording = read_label_csv(
        write_file("Label.csv", format_label_csv((n, FULL_PRECISION_LABELS) for n in numbers))
    )
    assert recording.frame.tolist() == [number for number in numbers for _ in range(2)]
    assert to_label_rows(recording.get_labels(6993)) == to_label_rows(FULL_PRECISION_LABELS)


@pytest.mark.parametrize(
    "text",
    [
        f"{LUMPI_HEADER}\n{CSV_ROWS}",
        "\ufeff" + CSV_ROWS.replace("\n", "\r\n"),
        f"Measurement 4\n{LUMPI_HEADER}\n,,,\n" + CSV_ROWS.replace("\n", ",1,2,x\n\n", 1),
        f"{LUMPI_HEADER}\n{CSV_ROWS}".replace(",", ";").replace(".", ","),
        CSV_ROWS.replace(",", "\t"),
        CSV_ROWS.replace(",", " , "),
        "\n".join('"' + row.replace(",", '","') + '"' for row in CSV_ROWS.split()),
    ],
)
def test_label_csv_formatting_variants_parse_equally(write_file, text):
    recording = read_label_csv(write_file("Label.csv", text))
    common_values = (2, -1, 4.5, 1.8, 1.5, 0.3)
    assert {number: to_label_rows(recording.get_labels(number)) for number in (2, 3, 4, 7, 8)} == {
        2: None,
        3: [(5.5, *common_values, "Car", 1), (5.5, *common_values, "Van", 3)],
        4: [],
        7: [(-1.25, *common_values, "Person", 2)],
        8: None,
    }


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (format_lumpi_row(1)[:-4], "the row has 15 of its 16"),
        (format_lumpi_row(1, x="nan"), "x is 'nan'"),
        (format_lumpi_row(1, x=""), "x is ''"),
        (format_lumpi_row("noon"), "the time is 'noon'"),
        (format_lumpi_row(1, class_id=8), "the class is 8"),
        (format_lumpi_row(1, actor=1.5), "the object id is '1.5'"),
        (format_lumpi_row(1).replace("1.8", "-1.8"), "width is -1.8"),
    ],
)
@pytest.mark.parametrize("preceding_row_count", [0, 9])
def test_invalid_csv_row_is_reported_with_its_line_in_any_block(
    write_file, monkeypatch, row, cause, preceding_row_count
):
    monkeypatch.setattr(lumpi_labels, "_BLOCK_BYTES", 200)
    with pytest.raises(InputError, match=f"Label.csv, line {preceding_row_count + 3}: {cause}"):
        read_label_csv(
            write_file(
                "Label.csv", "\n".join([LUMPI_HEADER, "", *[format_lumpi_row(0)] * preceding_row_count, row])
            )
        )


def test_label_csv_without_rows_is_rejected(write_file):
    with pytest.raises(InputError, match="holds no labels"):
        read_label_csv(write_file("Label.csv", LUMPI_HEADER))


def test_kitti_label_is_transformed_to_the_lidar_frame(write_file):
    ignored = "DontCare -1 -1 -10 1 2 3 4 -1 -1 -1 -1000 -1000 -1000 -10\n"
    calibration = write_file("calib.txt", "\ufeff" + CALIBRATION.replace("\n", "\r\n\r\n"))
    labels = read_kitti_labels(write_file("a.txt", ignored + KITTI_CAR), calibration)
    assert labels.name.tolist() == ["Car"]
    np.testing.assert_allclose(labels.box, [[10.3, -2, -1.7 + 0.75, 4.2, 1.8, 1.5, -0.5 - math.pi / 2]])
    assert len(read_kitti_labels(write_file("b.txt", ignored), calibration)) == 0


@pytest.mark.parametrize(
    ("label", "calibration", "message"),
    [
        (KITTI_CAR[:-5], CALIBRATION, "a.txt, line 1: the row has 14 of its 15"),
        (KITTI_CAR.replace("1.8", "0"), CALIBRATION, "a.txt, line 1: width is 0"),
        ("Police " + KITTI_CAR, CALIBRATION, "a.txt, line 1: the truncation is 'Car'"),
        (KITTI_CAR, CALIBRATION.replace("R0_rect", "R0"), "calib.txt has 0 lines for R0_rect"),
        (KITTI_CAR, CALIBRATION[:-5], "calib.txt, line 2: the row has 11 of its 12"),
        (KITTI_CAR, CALIBRATION.replace("1 0 0 0 1", "0 0 0 0 0"), "line 1: R0_rect holds no rotation"),
    ],
)
def test_invalid_kitti_file_is_reported_with_name_and_cause(write_file, label, calibration, message):
    with pytest.raises(InputError, match=message):
        read_kitti_labels(write_file("a.txt", label), write_file("calib.txt", calibration))


def test_kitti_box_point_counts_match_openpcdet_object_database(reference_data):
    directory = reference_data / "data/kitti"
    crops = sorted((directory / "gt_database").iterdir())
    assert len(crops) == 10
    for crop in crops:
        frame, name, index = crop.stem.split("_")
        labels = read_kitti_labels(directory / f"label_2/{frame}.txt", directory / f"calib/{frame}.txt")
        counts = SortedCloud(read_cloud(directory / f"velodyne/{frame}.bin")).count_points(labels.box)
        assert labels.name[int(index)] == name
        assert counts[int(index)] == pytest.approx(crop.stat().st_size / 16, rel=0.02), crop.name


def test_kitti_box_centre_projects_into_its_image_box(reference_data):
    labels, calibration = (
        reference_data / "data/kitti" / part / "000003.txt" for part in ("label_2", "calib")
    )
    left, top, right, bottom = map(float, labels.read_text().split()[4:8])
    column, row, depth = read_lidar_to_image(calibration) @ [
        *read_kitti_labels(labels, calibration).box[0, :3],
        1,
    ]
    assert left < column / depth < right
    assert top < row / depth < bottom
