"""Rendering of the report's Jinja templates."""

from base64 import b64encode
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from engine.report import disclosure_text
from engine.report.charts import build_history_chart, format_precision_outline
from engine.report.contents import ReportContents
from engine.report.path_redaction import strip_directories
from engine.visualization.scene import SquareRegion
from guards import score_formula
from guards.track import FRAMES
from ledger.findings import abbreviate_evidence

_HEADER = "<!DOCTYPE html>\n<!-- urbantwin-engine report -->"


@cache
def _load_template() -> Template:
    environment = Environment(
        loader=PackageLoader("engine.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_strip_value_directories,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "score": _format_score,
        "gain": _format_gain,
        "png_uri": _encode_png_uri,
        "short_evidence": abbreviate_evidence,
    }
    environment.globals |= {
        "formula": score_formula,
        "FRAMES": FRAMES,
        "SIMULATED_NOTICE": disclosure_text.SIMULATED_NOTICE,
        "build_history_chart": build_history_chart,
        "format_precision_outline": format_precision_outline,
    }
    return environment.get_template("page.html")


def render_page(contents: ReportContents) -> str:
    page = _load_template().render(
        vars(contents),
        disclosure_sections=disclosure_text.build_sections(contents.disclosure),
        map_side_m=2 * SquareRegion.from_point_range(contents.track.point_range).radius_m,
    )
    return f"{_HEADER}\n{page}\n"


def _strip_value_directories(value: object) -> object:
    return strip_directories(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _format_score(value: float | None, decimals: int = 4) -> str:
    return "\N{EN DASH}" if value is None else f"{value:.{decimals}f}"


def _format_gain(value: float, decimals: int = 4) -> str:
    return f"{value:+.{decimals}f}".replace("-", "\N{MINUS SIGN}")


def _encode_png_uri(data: bytes) -> Markup:
    return Markup("data:image/png;base64,") + b64encode(data).decode()
