"""The docs' tables follow the code. Run this file to rewrite the settings page."""

import re

from carpool.jobs.parameters import Parameters
from carpool.settings import SETTINGS
from support.names import ROOT

SETTINGS_PAGE = ROOT / "docs" / "settings.md"
HEADER = "| Setting | Default | Meaning |\n|---|---|---|\n"


def settings_page():
    def shown(default):
        text = str(default).lower() if isinstance(default, bool) else default
        return "" if default is None else f"`{text}`"

    rows = [
        f"| `{setting.name}` | {shown(setting.default)} | {setting.metadata['description']} |\n"
        for setting in SETTINGS
    ]
    return SETTINGS_PAGE.read_text().partition(HEADER)[0] + HEADER + "".join(rows)


def test_the_settings_page_is_current():
    assert SETTINGS_PAGE.read_text() == settings_page(), "run: make docs"


def test_every_parameter_is_documented():
    page = (ROOT / "docs" / "parameters.md").read_text()
    names = [*Parameters.model_fields, *Parameters.aliases, *Parameters.neutral]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


if __name__ == "__main__":
    SETTINGS_PAGE.write_text(settings_page())
