"""Files as people save them, in any language."""
# ruff: noqa: RUF001

import json
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from openpyxl import Workbook
from rouge_score.rouge_scorer import RougeScorer

import tiny
from arena_ray import InputError, plan
from arena_ray.tasks.files import read_rows
from arena_ray.tasks.graders import Grader
from arena_ray.tasks.loading import Task
from arena_ray.tasks.overlap import asking
from arena_ray.tasks.sources import Locations
from arena_ray.tasks.task import DataSettings


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def taught(*paths, **settings):
    """Each training row as its prompt and its reply."""
    task = Task(DataSettings(path=paths, **settings), Locations(), guesses=True)
    return [tuple(turn.content for turn in row.messages) for row in task.training_set(False).rows]


@pytest.mark.parametrize("plain_rows", [0, 300])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Proszę o zwrot pieniędzy za zamówienie. Gdzie jest moja przesyłka?", "cp1250"),
        ("Siparişim nerede? Lütfen yardım edin. Ürünü iade etmek istiyorum", "cp1254"),
        ("Где моя карта? Я жду уже неделю", "cp1251"),
        ("カードがまだ届きません", "cp932"),
        ("我的卡还没有到", "gbk"),
        ("카드가 아직 도착하지 않았습니다", "cp949"),
        ("¿Dónde está mi tarjeta? Llevo un año esperándola", "cp1252"),
        ("It’s £5 – or €6", "cp1252"),
        ("It is 20°C and ½ a cup", "cp1252"),
        ("café", "utf-8"),
        ("It’s late", "utf-8"),
        ("漢", "utf-16"),
    ],
)
def test_text_is_read_in_the_encoding_it_was_saved_in(text, encoding, plain_rows):
    lines = ["text,label", *["Where is my card please,card"] * plain_rows, f"{text},late"]
    Path("a.csv").write_bytes("\r\n".join(lines).encode(encoding))
    *_, row = read_rows(Path("a.csv"))
    assert row["text"] == text and bool(row.file.notes) == (encoding != "utf-8")


def workbook(*sheets):
    book = Workbook()
    book.remove(book.active)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    return book


def test_a_hidden_sheet_is_not_read():
    book = workbook([["prompt", "response"], ["old", "draft"]], [["prompt", "response"], ["new", "final"]])
    book.worksheets[0].sheet_state = "hidden"
    book.active = 1
    book.save("a.xlsx")
    assert taught("a.xlsx") == [("new", "final")]


@pytest.mark.parametrize("column", [26, 16384])
def test_a_stray_space_at_the_end_of_a_sheet_costs_no_memory(column):
    from datetime import datetime

    book = workbook([[], [None, "prompt", "response"], [None, "when", datetime(2024, 1, 5)], [None, "how many", 27.0]])
    book.save("clean.xlsx")
    book.active.cell(2**20, column, " ")
    book.save("stray.xlsx")
    program = (
        "import json, pathlib; from arena_ray.tasks.files import read_rows;"
        "print(json.dumps([[row.origin, dict(row)] for row in read_rows(pathlib.Path('stray.xlsx'))]))"
    )

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))

    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, preexec_fn=limit)
    clean = [[row.origin.replace("clean", "stray"), dict(row)] for row in read_rows(Path("clean.xlsx"))]
    assert done.returncode == 0 and json.loads(done.stdout) == clean, done.stderr
    assert clean[0] == ["stray.xlsx, line 3", {"prompt": "when", "response": "2024-01-05"}]


TICKETS = [(f"Ticket {n} is about a card that never came", ("late", "question")[n % 2]) for n in range(30)]


@pytest.mark.parametrize(
    "first", [TICKETS[0], ("Nobody else has ever asked this", "late"), ("Is this a new one?", "rare")]
)
def test_a_file_with_no_header_keeps_its_first_row(first):
    rows = [first, *TICKETS[1:8]]
    Path("a.csv").write_text("".join(f"{text},{label}\n" for text, label in rows))
    assert taught("a.csv") == rows


@pytest.mark.parametrize("header", ["0,1", "msg,queue", "What did the customer write to us?,Queue"])
def test_a_header_of_unknown_names_is_still_one(header):
    Path("a.csv").write_text(header + "\n" + "".join(f"{text},{label}\n" for text, label in TICKETS))
    assert taught("a.csv") == TICKETS


@pytest.mark.parametrize(("label", "fault"), [("", "is empty"), ("late", "has one value")])
def test_a_column_of_labels_that_holds_none_is_named(label, fault):
    Path("a.csv").write_text("msg,queue\n" + "".join(f"{text},{label}\n" for text, _ in TICKETS))
    with pytest.raises(InputError, match=f"`queue` {fault}"):
        taught("a.csv")


@pytest.mark.parametrize("other", ["body,team", "msg,team"])
def test_files_with_other_columns_are_refused_as_one_table(other):
    swapped = [row[::-1] for row in TICKETS[15:]]
    files = [("a.csv", "msg,queue", TICKETS[:15]), ("b.csv", other, TICKETS[15:]), ("c.csv", "Queue,MSG", swapped)]
    for name, header, rows in files:
        Path(name).write_text(header + "\n" + "".join(f"{x},{y}\n" for x, y in rows))
    assert taught("a.csv", "c.csv") == TICKETS
    with pytest.raises(InputError, match=r"b\.csv, line 2: this file has the columns"):
        taught("a.csv", "b.csv")


@pytest.mark.parametrize("marks", [("up", "down"), ("Good", "Bad"), ("👍", "👎"), ("1", "-1"), ("keep", "bin")])
def test_what_an_error_advises_for_a_column_of_marks_works(marks):
    rows = [{"prompt": f"q{n}", "response": f"reply {n + 10}", "thumbs": marks[n % 2]} for n in range(8)]
    with pytest.raises(InputError, match="verdict on each reply") as refusal:
        taught(tiny.write_rows("a.jsonl", rows))
    assert ("keep: thumbs" in str(refusal.value)) == (marks[0] != "keep")
    if marks[0] != "keep":
        assert [prompt for prompt, _ in taught("a.jsonl", columns={"keep": "thumbs"})] == ["q0", "q2", "q4", "q6"]


@pytest.mark.parametrize("reply", [lambda n: ("late", "lost")[n % 2], lambda n: f"We are sorry about order {n}. " * 5])
def test_a_few_rows_past_the_context_are_dropped_whichever_are_held_out(base, reply):
    long_rows_held_out = 0
    for seed in range(6):
        texts = [f"{n}x{seed}" for n in range(100)] + [f"{word}{seed} " * 400 for word in ("ab", "cd", "ef")]
        rows = [{"prompt": text, "response": reply(n)} for n, text in enumerate(texts)]
        found = plan({"model": str(base), "data": tiny.write_rows("a.jsonl", rows), "general": ["facts"]})
        dropped = " ".join(found["warnings"])
        long_rows_held_out += "a_holdout: dropped" in dropped
        assert "longer than 1024 tokens" in dropped
    assert long_rows_held_out


@pytest.mark.parametrize(
    ("one", "other"),
    [("मेरा बिल", "मेरी बेल"), ("கால் வலி", "கோல் வேலி"), ("ข้าวขาว", "ข่าวข้าว"), ("عِلْم", "عَلَم"), ("বই কিনি", "বই কেনা")],
)
def test_texts_that_differ_only_in_their_vowel_signs_are_different(one, other):
    assert asking([one], [other, f"{one}!"]) == {1}
    gold = {"answer": one, "labels": [one, other]}
    for name in ("label", "rouge", "f1"):
        grader = Grader.named(name)
        assert grader.score(one, gold) == 1 > grader.score(other, gold), name


@pytest.mark.parametrize("name", ["rouge", "f1"])
@pytest.mark.parametrize(
    ("answer", "reply"), [("моя карта не пришла", "моя карта уже здесь."), ("我的卡片。", "我的手机"), ("กขคง", "กขจฉ")]
)
def test_half_of_the_words_score_a_half_in_any_script(name, answer, reply):
    assert Grader.named(name).score(reply, {"answer": answer}) == pytest.approx(0.5)


def test_rouge_on_english_is_the_librarys_own():
    answer, reply = "The cat's on_the mat, at 3.5 o'clock!", "A cat sat -- on the MAT at 3 o'clock."
    expected = RougeScorer(["rougeL"]).score(answer, reply)["rougeL"].fmeasure
    assert Grader.named("rouge").score(reply, {"answer": answer}) == pytest.approx(expected)


def test_a_template_takes_a_column_that_is_named_in_any_script():
    tiny.write_rows("a.jsonl", [{"प्रश्न": "क्या?", "response": "हाँ"}])
    assert taught("a.jsonl", prompt="Q: {प्रश्न}") == [("Q: क्या?", "हाँ")]
