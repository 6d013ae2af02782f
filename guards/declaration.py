"""The declaration that every upload must include."""

from guards.track import Track

CHECKED_PHRASE = "I confirm that I did not train on any frame listed in"
STATEMENT = (
    f"{CHECKED_PHRASE} forbidden_frames.txt, and that all submitted detections were produced by a model "
    "trained only on synthetic data I generated."
)


def format_declaration(team: str, track: Track) -> str:
    # No date: the same inputs must give the same zip.
    return f"{STATEMENT}\n\nTeam: {team}\nTrack: {track.name}\n"


def is_text_accepted(data: bytes) -> bool:
    return CHECKED_PHRASE.lower().encode() in data.lower()


def is_text_complete(data: bytes) -> bool:
    return STATEMENT.lower().rstrip(".").encode() in b" ".join(data.lower().split())


def is_pdf_accepted(data: bytes) -> bool:
    return len(data) > 100 and data.startswith(b"%PDF")
