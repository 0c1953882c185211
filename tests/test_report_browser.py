"""The report's page in Chromium."""

import shutil

import pytest
from audit_support import Run, cli
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright
from report_support import PATIENT, Troubled, history_of, patient_run, stopped_run
from table_fixtures import clinic, save

from dppfl.audit import report
from dppfl.audit.verdict import Finding

pytestmark = pytest.mark.browser

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = "<img src=x onerror=alert(1)>"
PHONE = {"width": 340, "height": 700}


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    return patient_run(tmp_path_factory.mktemp("report") / "run", Troubled())


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a run's page, or the given HTML. No page may fetch anything or raise an error."""
    contexts, problems = [], []

    def visit(source, **options):
        path = tmp_path / f"page-{len(contexts)}.html"
        if isinstance(source, Run):
            assert cli("report", source.root, "--out", path).exit_code == 0
        else:
            path.write_text(source, "utf-8")
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.on("console", lambda said: said.type != "error" or problems.append(said.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda sent: sent.url == path.as_uri() or problems.append(sent.url))
        page.goto(path.as_uri())
        return page

    yield visit
    for context in contexts:
        context.close()
    assert problems == []


def await_colour(page, across, down, kind):
    page.wait_for_function(
        """([across, down, kind]) => {
            const grid = document.getElementById("grid"), pen = grid.getContext("2d");
            const pixel = pen.getImageData(across * grid.width, down * grid.height, 1, 1).data;
            const hex = [...pixel.slice(0, 3)].map((part) => part.toString(16).padStart(2, "0"));
            return `#${hex.join("")}` === getComputedStyle(grid).getPropertyValue(`--${kind}`);
        }""",
        arg=[across, down, kind],
    )


def test_the_page_tells_the_run(visit, troubled):
    page = visit(troubled)

    expect(page.locator("#audit")).to_contain_text("Audit: pass 3 models recomputed")
    expect(page.locator(".figures")).to_contain_text(f"{troubled.result.accuracy:.2%}")
    for section in ("score", "time", "bytes", "reputation", "privacy"):
        assert page.locator(f"#{section} :is(.line, .bars)").first.bounding_box()["width"] > 100
    expect(page.locator("#clients tbody tr").nth(1).locator("th, td")).to_contain_text(
        ["client-1", "2 of 4", "2.12", "1e-05", "not finite (1), task error (1)"]
    )


def test_the_grid_the_table_and_the_keyboard_lead_to_a_round(visit, troubled):
    page = visit(troubled)
    grid, detail = page.locator("#grid"), page.locator("#detail")
    box = grid.bounding_box()

    grid.click(position={"x": 0.37 * box["width"], "y": 0.3 * box["height"]})
    expect(page.locator("#pointed")).to_have_text("Round 2, client-1: not finite")
    expect(detail).to_contain_text("Committed with 4 of 5 clients")
    expect(detail).to_contain_text("not finite: client-1")
    groups = [", ".join(f"client-{i}" for i in g) for g in troubled.result.rounds[1].groups[0]]
    expect(detail.locator(".groups li")).to_have_text(groups)

    page.locator("#rounds").get_by_role("link", name="3").click()
    expect(detail).to_contain_text("Skipped: too few clients")
    page.get_by_role("slider").press("Home")
    expect(detail).to_contain_text("Committed with 5 of 5 clients")


def test_the_grid_follows_the_colour_scheme(visit, troubled):
    page = visit(troubled)
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        await_colour(page, 0.37, 0.1, "counted")
        await_colour(page, 0.37, 0.3, "declined")
        await_colour(page, 0.62, 0.1, "uncommitted")
    assert len(backgrounds) == 2


def test_a_broken_group_its_regrouping_and_unconfirmed_sums_are_shown(visit, tmp_path):
    run = Run.make(tmp_path / "run", clients=12, rounds=2, dropout=0.2, member_dropout=1.0, seed=1)
    result = next(each for each in run.result.rounds if len(each.groups) > 1)
    page = visit(run)
    page.get_by_role("spinbutton").fill(str(result.number))

    first_wave, moved_on = page.locator(".groups").first, {c for g in result.groups[1] for c in g}
    lost = [c for g in result.groups[0] for c in g if c in result.dropped and c not in moved_on]
    expect(first_wave.locator("s")).to_have_text([f"client-{index}" for index in lost])
    broken = [group for group in result.groups[0] if set(lost) & set(group)]
    expect(first_wave.locator(".broken")).to_have_count(len(broken))
    expect(page.locator("#detail")).to_contain_text("Regrouping, wave 1")
    unconfirmed = [str(finding) for finding in run.audit().unconfirmed_sums]
    assert unconfirmed
    expect(page.locator("#committee li")).to_have_text(unconfirmed)


def test_nothing_overflows_a_phone(visit, troubled, tmp_path):
    for run in (troubled, stopped_run(tmp_path / ("x" * 100))):
        page = visit(run, viewport=PHONE)
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_charts_and_tables_need_no_script(visit, troubled):
    page = visit(troubled, java_script_enabled=False)
    assert page.locator("#score .line").is_visible()
    assert page.locator("#rounds tbody tr").count() == 4


def test_users_text_stays_text_in_a_regression(visit, tmp_path):
    label = f"</script>{MARKUP}{{{{7*7}}}}"
    table = save(clinic().rename(columns={"cost": label}), tmp_path / "clinic.csv")
    root, settings = tmp_path / MARKUP, tmp_path / "run.toml"
    settings.write_text("[deadlines]\n" + "".join(f"{k} = {v}\n" for k, v in PATIENT.items()))
    options = ("--csv", table, "--label", label, "--clients", 3, "--rounds", 1, "--out", root)
    assert cli("run", settings, *options).exit_code == 0
    history, verdict = history_of(Run.at(root))
    verdict.fail(Finding("malformed", MARKUP, sender=MARKUP))
    history.rows[0] = replace(history.rows[0], lost_members=(f"</script>{MARKUP}",))
    page = visit(report.as_page(root.name, history, verdict))

    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(page.locator("#score")).to_contain_text(
        f"R² by round The model predicts the column “{label}”"
    )
    expect(page.locator("#audit")).to_contain_text(f"{MARKUP}: {MARKUP}")
    expect(page.locator("#detail")).to_contain_text(f"</script>{MARKUP}")
    assert page.locator("img").count() == 0


def test_a_very_long_run_shows_its_latest_rounds_and_says_so(visit, troubled):
    history, verdict = history_of(troubled)
    history.rows = [replace(history.rows[i % 4], round=i + 1) for i in range(2400)]
    page = visit(report.as_page("long", history, verdict))

    expect(page.locator("#participation")).to_contain_text("the last 2,000 rounds")
    expect(page.locator("#time")).to_contain_text("A bar is the mean of 24 rounds")
    page.locator("[data-round='403']").click()
    expect(page.locator("#detail")).to_contain_text("Skipped")
