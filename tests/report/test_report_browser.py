"""The report's page in Chromium."""

import re
import shutil
import subprocess

import pytest
from audit_support import PATIENT, Run, cli
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright
from report_support import Named, Troubled, cheated_run, history_of, patient_run, stopped_run
from table_fixtures import clinic, save

from dppfl.audit.verdict import Finding
from dppfl.report import page as report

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


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A page with every table, and the longest names that a log can hold."""
    task = Troubled()
    task.score_name = lambda: "W" * 64
    history, verdict = history_of(patient_run(tmp_path_factory.mktemp("wide") / "run", task))
    history.rows = [
        replace(history.rows[i % 4], round=i + 1, test_score=-1.234e-10) for i in range(40)
    ]
    verdict.events.refuse("client-1", "forged")
    verdict.blame("client-1", "too_many_announcements", 2)
    return report.as_page("x" * 100, history, verdict).replace("client-1", "m" * 64)


def test_the_page_tells_the_run(visit, troubled):
    page = visit(troubled)

    expect(page.locator("#audit")).to_contain_text("Audit: pass 3 models recomputed")
    expect(page.locator(".figures")).to_contain_text(f"{troubled.result.accuracy:.2%}")
    for section in ("score", "time", "bytes", "privacy"):
        assert page.locator(f"#{section} :is(.line, .bars)").first.bounding_box()["width"] > 100
    expect(page.locator("#clients tbody tr").nth(1).locator("th, td")).to_contain_text(
        ["client-1", "2 of 4", "2.12", "1e-05", "not finite: round 2; task error: round 3"]
    )


def test_the_grid_the_table_and_the_keyboard_lead_to_a_round(visit, troubled):
    page = visit(troubled)
    grid, detail = page.locator("#grid"), page.locator("#detail")
    box = grid.bounding_box()

    grid.click(position={"x": 0.37 * box["width"], "y": 0.3 * box["height"]})
    expect(page.locator("#pointed")).to_have_text("Round 2, client-1: not finite")
    expect(detail).to_contain_text("Committed with 3 of 5 clients")
    expect(detail).to_contain_text("sat out, since its cohort lacked client-1")
    expect(detail).to_contain_text("Its seal split a cohort")
    expect(detail).to_contain_text("not finite: client-1")
    expect(page.locator("#client h3")).to_have_text("client-1 in rounds 1–4")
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
        await_colour(page, 0.62, 0.1, "waiting")
    assert len(backgrounds) == 2


def test_a_broken_group_its_regrouping_and_unconfirmed_sums_are_shown(visit, tmp_path):
    run = Run.make(
        tmp_path / "run", clients=12, rounds=2, dropout=0.2, member_dropout=1.0, seed=1, crowd=1
    )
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
    assert page.locator("#reputation .line").first.bounding_box()["width"] > 100


def test_a_failed_seal_a_cheat_and_those_who_sat_out_are_shown(visit, tmp_path):
    run = cheated_run(tmp_path / "run")
    page = visit(run)

    expect(page.locator("#audit")).to_contain_text("Proved to have cheated: client-4")
    expect(page.locator("#time .legend")).to_contain_text("proof")
    page.get_by_role("spinbutton").fill("2")
    expect(page.locator("#facts")).to_contain_text("Its seal failed: the masks did not cancel")
    page.get_by_role("spinbutton").fill("3")
    expect(page.locator("#facts")).to_contain_text("Named as a cheat")
    mate = min(run.result.rounds[2].sat_out_for)
    await_colour(page, 2.5 / 4, (mate + 0.5) / 9, "waiting")
    await_colour(page, 2.5 / 4, 4.5 / 9, "refused")
    await_colour(page, 1.5 / 4, 4.5 / 9, "uncommitted")
    page.set_viewport_size({"width": 320, "height": 700})
    assert page.evaluate(CUT_OFF) == []


CUT_OFF = """() => [...document.querySelectorAll("section :is(th, td, li, p, select, .scroll)")]
    .filter((each) => each.checkVisibility())
    .filter((each) => each.scrollWidth > each.clientWidth + 1 || each.getBoundingClientRect().right
        > each.closest("section").getBoundingClientRect().right)
    .map((each) => each.textContent.slice(0, 80))"""


def test_nothing_is_cut_off_at_any_width(visit, troubled, wide, tmp_path):
    for source in (troubled, wide, stopped_run(tmp_path / "run")):
        page = visit(source)
        for width in (320, 390, 768, 930, 1280):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") == width
            assert page.evaluate(CUT_OFF) == [], width


def test_on_a_phone_each_value_stands_beside_its_heading(visit, troubled):
    row = visit(troubled, viewport={"width": 390, "height": 700}).locator("#clients tbody tr").first
    assert "Rounds counted: 3 of 4" in row.aria_snapshot()


def test_a4_has_every_row_to_its_last_column(visit, wide, tmp_path):
    if not shutil.which("pdftotext"):
        pytest.skip("no pdftotext on PATH")
    page, pdf = visit(wide, color_scheme="dark"), tmp_path / "page.pdf"
    page.pdf(path=pdf, format="A4", margin={"left": "1.5cm", "right": "1.5cm"})
    text = subprocess.check_output(["pdftotext", "-layout", pdf, "-"], text=True)
    assert len(re.findall(r"Round\s\d+ .* (recomputed|unchanged)\n", text)) == 40


def test_print_fits_the_page_in_light_colours(visit, wide):
    page = visit(wide, color_scheme="dark")
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 680, "height": 1000})
    assert page.evaluate(CUT_OFF) == []
    assert page.evaluate("getComputedStyle(document.body).color") == "rgb(26, 32, 41)"
    await_colour(page, 0.01, 0.1, "counted")


def expect_round(page, number, words):
    expect(page.get_by_role("spinbutton")).to_have_value(str(number))
    expect(page.get_by_role("slider")).to_have_value(str(number))
    expect(page.locator("#facts")).to_contain_text(f"Round {number}{words}")


def test_back_finds_the_round_and_the_client_that_were_open(visit, troubled):
    page = visit(troubled)
    page.get_by_role("spinbutton").fill("3")
    page.get_by_role("combobox").select_option("client-2")
    page.goto("about:blank")
    page.go_back()
    expect_round(page, 3, "Skipped")
    expect(page.get_by_role("combobox")).to_have_value("client-2")
    expect(page.locator("#client h3")).to_contain_text("client-2")

    for number in (1, 2):
        page.locator(f"[data-round='{number}']").click()
    page.reload()
    expect_round(page, 2, "Committed with 3 of 5")


@pytest.mark.parametrize("typed", ["25", "0", "-1", "2.5", "e", "1e99"])
def test_a_round_that_is_not_there_shows_no_facts(visit, troubled, typed):
    page = visit(troubled)
    box = page.get_by_role("spinbutton")
    box.clear()
    box.press_sequentially(typed)
    expect(page.locator("#detail")).to_have_text(re.compile(r"^[^.]*\. The page has rounds 1–4\.$"))
    expect(box).to_have_attribute("aria-invalid", "true")
    box.fill("3")
    expect_round(page, 3, "Skipped")


def test_the_keyboard_alone_reaches_a_clients_rounds(visit, troubled):
    page = visit(troubled)

    def tab_to(locator):
        for _ in range(12):
            page.keyboard.press("Tab")
            focused = page.locator(":focus")
            assert focused.evaluate("each => getComputedStyle(each).outlineStyle") == "solid"
            assert focused.bounding_box()["width"] > 10
            if locator.and_(focused).count():
                return
        raise AssertionError(f"{locator} is out of the keyboard's reach")

    tab_to(page.get_by_role("combobox", name="Client"))
    page.keyboard.press("ArrowDown")
    told = ["counted: rounds 1, 4", "task error: round 3", "not finite: round 2"]
    expect(page.locator("#client li")).to_have_text(told)

    tab_to(page.get_by_role("link", name="Skip the table of clients"))
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Skip the table of rounds")).to_be_focused()
    tab_to(page.get_by_role("link", name="Round 3"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("region", name="One round")).to_be_focused()
    expect_round(page, 3, "Skipped")
    assert page.get_by_role("table", name="Clients").get_by_role("rowheader").count() == 5


def test_only_a_whole_pass_is_green(visit, troubled, tmp_path):
    pruned, history = troubled.copy(tmp_path / "run"), history_of(troubled)[0]
    cli("prune", pruned.root)
    unread = report.as_page("unread", history, troubled.audit(recompute=False))
    whole, *partial = (
        visit(source).locator("#audit h2").evaluate("each => getComputedStyle(each).color")
        for source in (troubled, pruned, unread)
    )
    assert whole not in partial


def test_a_scores_name_stays_text(visit, tmp_path):
    name = f'"</script>{MARKUP}'
    page = visit(patient_run(tmp_path / "run", Named(name), clients=3, rounds=1))
    for part in (".figures", "#score h2", "#facts", "#rounds thead", "#clients thead"):
        expect(page.locator(part)).to_contain_text(name)
    assert page.locator("img").count() == 0


def test_charts_and_tables_need_no_script(visit, troubled):
    page = visit(troubled, java_script_enabled=False)
    assert page.locator("#score .line").is_visible()
    assert page.locator("#rounds tbody tr").count() == 4
    assert not page.get_by_role("spinbutton").count()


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
