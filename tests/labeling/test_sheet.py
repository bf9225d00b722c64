import csv
import io
import re
import subprocess
import time

import pytest
import sqlalchemy as sa

from tests.support.audit_rows import REASON, build_audited_request, store_audits
from tests.support.programs import require_program
from tests.support.proxy import build_gated_route, run_tierwise, write_config
from tierwise.config.schema import Config
from tierwise.core.errors import UsageError
from tierwise.core.files.table_files import parse_table
from tierwise.core.units import DAY_S
from tierwise.labeling import labeler, sheet_file
from tierwise.reporting.status import read_status
from tierwise.store import feedback
from tierwise.store.engine import tables
from tierwise.store.engine.migrate import open_database
from tierwise.store.text.retention import prune_expired_rows

MODEL = {"url": "http://127.0.0.1:9/v1", "model": "m", "price": {"input": 1, "output": 1}}
SETTINGS = {"models": {"small": MODEL, "large": MODEL}, "routes": {"auto": build_gated_route()}}
CONFIG = Config.model_validate(SETTINGS)


@pytest.fixture
def database(tmp_path):
    return open_database(f"sqlite:///{tmp_path}/tierwise.db")


def build_traffic(agreeing, disagreeing, **settings):
    """Each question encodes its verdict, so that a test can label by it."""
    verdicts = ["agree"] * agreeing + ["disagree"] * disagreeing
    return [
        build_audited_request(verdict, f"case {verdict[0]}{n}", **settings)
        for n, verdict in enumerate(verdicts)
    ]


def export_sheet(database, size=200):
    labeler.create_sheet(database, CONFIG, "auto", size)
    with database.open_connection() as connection:
        return sheet_file.export_csv(connection, labeler.read_current_sheet(connection, "auto")[1])


def parse_rows(content):
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))


def is_disagreement(row):
    return "case d" in row["conversation"]


def import_sheet(database, text):
    return sheet_file.import_labels(
        database, parse_table(text.encode(), "sheet", sheet_file.IMPORT_COLUMNS)
    )


def label_rows(database, rows, correct):
    lines = (f"{row['row_id']},{'yes' if correct(row) else 'no'}" for row in rows)
    return import_sheet(database, "\n".join(["row_id,correct", *lines]))


def get_true_error(database):
    return read_status(database, CONFIG).routes["auto"].true_error


def test_estimate_counts_errors_that_both_models_share(database_url):
    database = open_database(database_url)
    store_audits(database, build_traffic(360, 40))
    rows = parse_rows(export_sheet(database))
    disagreements = [row for row in rows if is_disagreement(row)]
    agreements = [row for row in rows if not is_disagreement(row)]
    assert (len(disagreements), len(agreements)) == (30, 170)
    wrong = disagreements[:24] + agreements[:17]
    assert label_rows(database, rows, lambda row: row not in wrong).labelled == 200
    error = get_true_error(database)
    assert error.estimate == pytest.approx(0.1 * 0.8 + 0.9 * 0.1)
    assert 0.1 < error.low < error.estimate < error.high < 0.25
    assert (error.labels, error.current) == (200, True)


def test_surge_audits_have_lower_weight(database):
    store_audits(
        database, build_traffic(30, 0, probability=0.05) + build_traffic(0, 30, probability=0.45)
    )
    label_rows(database, parse_rows(export_sheet(database)), lambda row: not is_disagreement(row))
    assert get_true_error(database).estimate == pytest.approx(0.1)


def test_sheet_does_not_reveal_verdicts(database):
    store_audits(database, build_traffic(50, 50))
    content = export_sheet(database)
    for secret in ("agree", "small", "large", "tw_", "0.9", "reference", REASON):
        assert secret.encode() not in content
    groups = "".join("d" if is_disagreement(row) else "a" for row in parse_rows(content))
    assert len(re.findall("a+|d+", groups)) > 20  # a random order has 51 ± 5 runs


def test_sheet_samples_only_current_audits_with_verdicts(database):
    old = build_traffic(3, 3, at=time.time() - 8 * DAY_S)
    others = [
        *old,
        *build_traffic(3, 3, epoch=0),
        *build_traffic(3, 3, route="other"),
        build_audited_request("missing"),
    ]
    store_audits(database, others)
    with pytest.raises(labeler.NoAuditsError):
        export_sheet(database)
    store_audits(database, [build_audited_request(question="mine")])
    assert [row["conversation"] for row in parse_rows(export_sheet(database))] == ["[user] mine"]


@pytest.mark.parametrize(
    "text",
    ["=1+1", "-8", "1/2", "a;=1+1", 'a\n"@SUM(A1)', "a\t +1", "a\r=1", "\x1b[2J\0", "🙂" * 40_000],
    ids=range(9),
)
def test_cells_are_not_formulas_under_any_separator(database, text):
    store_audits(database, [build_audited_request(question=text, answer=text)])
    content = export_sheet(database)
    [row] = parse_rows(content)
    assert row["answer"].startswith("[assistant] ") and row["conversation"].startswith("[user] ")
    assert len(row["answer"].encode("utf-16-le")) // 2 <= 32_767
    pieces = re.split(r"[,;\t\r\n]", content.decode())
    assert not [piece for piece in pieces if re.match(r'[ "]*[=+\-@]', piece)]
    assert b"\0" not in content and b"\x1b" not in content
    if len(text) < 20 and text.replace("\n", "").replace("\t", "").isprintable():
        assert row["answer"].replace("\u2060", "") == f"[assistant] {text}"


def test_import_accepts_spreadsheet_output(database):
    store_audits(
        database,
        [
            build_audited_request(question='a; "b"\n{"c": 1}'),
            build_audited_request("disagree", "東京"),
        ],
    )
    saved = io.StringIO()
    writer = csv.writer(saved, delimiter=";")
    writer.writerows([["Labels for March"], [], ["Correct", "Row ID", "Conversation", "Notes"]])
    for row in parse_rows(export_sheet(database)):
        word = "FALSE" if "東京" in row["conversation"] else " Yes "
        writer.writerows([[word, row["row_id"].upper(), row["conversation"], "hm"], [""] * 4])
    imported = import_sheet(database, "\ufeff" + saved.getvalue())
    assert (imported.labelled, imported.bad, get_true_error(database).estimate) == (2, [], 0.5)


def test_invalid_row_is_reported_and_valid_rows_are_imported(database):
    store_audits(database, build_traffic(4, 2))
    a, b, c, d, e, _ = (row["row_id"] for row in parse_rows(export_sheet(database)))
    lines = ["row_id,correct", f"{a},yes", f"{b},maybe", "row_\0,no", f"{c},yes", f"{c},no"]
    imported = import_sheet(
        database, "\n".join([*lines, ",no", f"{d},", f"{e},no", f"{e},n", "```"])
    )
    assert (imported.labelled, imported.blank) == (2, 1)
    assert [(row.line, row.reason) for row in imported.bad] == [
        (3, "`correct`: 'maybe' is neither yes nor no"),
        (4, r"no sheet in this database has the row 'row_\x00'"),
        (6, "it contradicts row 5, so neither is taken"),
        (7, "`row_id` is empty"),
    ]
    with database.open_connection() as connection:
        labels = [line.correct for line in labeler.read_current_sheet(connection, "auto")[1]]
    assert labels == [True, None, None, None, False, None]
    with pytest.raises(UsageError, match="over 20,000 rows"):
        import_sheet(database, "row_id,correct\n" + f"{a},no\n" * 20_001)


def test_mostly_unlabelled_sheet_does_not_replace_complete_sheet(database):
    store_audits(database, build_traffic(10, 10))
    rows = sorted(parse_rows(export_sheet(database)), key=is_disagreement)
    label_rows(database, rows[:5], lambda row: True)
    assert get_true_error(database) is None  # no disagreement is labelled yet
    label_rows(database, rows, lambda row: True)
    again = sorted(parse_rows(export_sheet(database)), key=is_disagreement)
    label_rows(database, [again[0], again[-1]], lambda row: False)
    assert get_true_error(database).estimate == 0
    label_rows(database, again, lambda row: False)
    assert get_true_error(database).estimate == 1


def test_labels_outlive_their_text_and_then_expire_too(database_url):
    database = open_database(database_url)
    store_audits(database, answers := build_traffic(2, 2))
    feedback.record_feedback(database, answers[0][0].id, "", True)
    rows = parse_rows(export_sheet(database))
    prune_expired_rows(database, CONFIG, time.time() + 8 * DAY_S)
    with database.open_connection() as connection:
        assert labeler.read_current_sheet(connection, "auto")[1] == []
    assert label_rows(database, rows, lambda row: True).labelled == 4
    assert get_true_error(database).labels == 4
    prune_expired_rows(database, CONFIG, time.time() + 91 * DAY_S)
    with database.open_connection() as connection:
        for table in (tables.sheets, tables.sheet_rows, tables.feedback):
            assert connection.scalar(sa.select(sa.func.count()).select_from(table)) == 0


def test_cli_exports_imports_and_reports_true_error(database, tmp_path):
    write_config(tmp_path, SETTINGS)
    store_audits(database, build_traffic(9, 1))
    sheet = tmp_path / "sheet.csv"
    assert "A new sheet of 10" in run_tierwise("labels", "export", sheet, cwd=tmp_path).stderr
    assert sheet.stat().st_mode & 0o077 == 0
    again = run_tierwise("labels", "export", cwd=tmp_path)
    assert again.stdout == sheet.read_text()
    lines = sheet.read_text().splitlines()
    filled = [line.replace('""', "no" if "case d" in line else "yes") for line in lines[1:]]
    sheet.write_text("\n".join([lines[0], *filled, "row_1,,,no"]))
    assert run_tierwise("labels", "export", sheet, cwd=tmp_path).returncode == 2
    done = run_tierwise("labels", "import", "sheet.csv", cwd=tmp_path)
    assert (done.returncode, done.stderr[:13]) == (1, "sheet.csv:12:")
    assert "10 labelled, 0 left blank, 1 refused.\nauto: true error 10% (95%" in done.stdout
    assert "true error   10% (95%" in run_tierwise("status", cwd=tmp_path).stdout


def test_sheet_survives_libreoffice_round_trip(database, tmp_path):
    def convert_file(name, output_format, *options):
        profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
        command = [require_program("soffice"), profile, "--headless", *options]
        subprocess.run([*command, "--convert-to", output_format, name], cwd=tmp_path, check=True)

    texts = ["=1+1", "1/2", "007", 'a; "b",\n\n=c\n', "東京 🙂 שלום", "long " * 9000]
    store_audits(database, [build_audited_request(question=text, answer=text) for text in texts])
    first_row = parse_rows(export_sheet(database))[0]
    label_rows(database, [first_row], lambda row: True)
    with database.open_connection() as connection:
        content = sheet_file.export_csv(
            connection, labeler.read_current_sheet(connection, "auto")[1]
        )
    label_rows(database, [first_row], lambda row: False)
    content = content.replace(b'"","was blank"', b'TRUE,"was blank"')
    (tmp_path / "sheet.csv").write_bytes(content)
    # The filter options are the separator, the quote and the encoding (76 is UTF-8).
    convert_file("sheet.csv", "ods", "--infilter=CSV:44,34,76")
    convert_file("sheet.ods", "csv:Text - txt - csv (StarCalc):59,34,76")
    saved = (tmp_path / "sheet.csv").read_bytes().decode("utf-8-sig")
    assert list(csv.DictReader(io.StringIO(saved, newline=""), delimiter=";")) == parse_rows(
        content
    )
    result = import_sheet(database, saved)
    assert (result.labelled, result.superseded, result.bad) == (5, 1, [])


def test_import_conflict_needs_overwrite(database, tmp_path):
    write_config(tmp_path, SETTINGS)
    store_audits(database, build_traffic(1, 0))
    content = export_sheet(database)
    label_rows(database, parse_rows(content), lambda row: True)
    (tmp_path / "sheet.csv").write_bytes(content.replace(b'""', b"wrong"))
    refused = run_tierwise("labels", "import", "sheet.csv", cwd=tmp_path)
    assert refused.returncode == 1 and "labelled `yes` after this file" in refused.stderr
    accepted = run_tierwise("labels", "import", "sheet.csv", "--overwrite", cwd=tmp_path)
    assert accepted.stdout.startswith("1 labelled, 0 left blank, 0 refused.")


def test_invalid_row_has_its_spreadsheet_number(database):
    store_audits(database, [build_audited_request(question="a\n" * 20) for _ in range(150)])
    rows = list(csv.reader(io.StringIO(export_sheet(database).decode("utf-8-sig"), newline="")))
    rows = [["A title"], [], *rows[:9], [], *rows[9:]]
    rows[149][3] = "maybe"
    saved = io.StringIO()
    csv.writer(saved).writerows(rows)
    assert [row.number for row in import_sheet(database, saved.getvalue()).bad] == [150]
