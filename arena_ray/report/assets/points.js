// Filtering the points, and showing what one of them forgot.
"use strict";

const LOST = "A question is lost if its score fell by half or more, as from right to wrong. " +
  "That score is the mean over any seeds and samples, and the replies shown are those that differ most.";

// A report that is opened from its store's folder knows where that store is now.
function storage() {
  const { sweep, storage: written } = document.body.dataset;
  const path = location.protocol === "file:" ? decodeURIComponent(location.pathname) : "";
  const ending = `/sweeps/${sweep}/report.html`;
  return { written, now: path.endsWith(ending) ? path.slice(0, -ending.length) : written };
}

function quoted(word) {
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`;
}

function followStore(command) {
  if (storage().now !== storage().written) {
    command.querySelector("span").textContent = quoted(storage().now);
  }
}

function excerpt(title, { text, left_out: leftOut, truncated, reason }, ...more) {
  const marks = [
    reason && `The judge: ${reason}`,
    truncated && "Cut off at the token limit.",
    leftOut && `${leftOut.toLocaleString("en")} characters are left out at […].`,
  ].filter(Boolean);
  return element(
    "div", {},
    element("div", { className: "note" }, title),
    element("pre", {}, text || "(empty)"),
    ...marks.map((mark) => element("div", { className: "cut" }, mark)),
    ...more,
  );
}

function flipsOf(benchmark, kind) {
  const { count, shown } = benchmark[kind];
  const rows = shown.map((flip) => {
    const [before, after] = flip.verdicts;
    const gold = flip.gold === null ? [] : [element("div", { className: "gold" }, element("b", {}, "Right answer: "), flip.gold)];
    return element(
      "div", { className: "flip" },
      excerpt("Question", flip.question, ...gold),
      excerpt(`The base model, ${before}`, flip.before),
      excerpt(`This point, ${after}`, flip.after),
    );
  });
  const more = count > shown.length ? [element("p", { className: "note more" }, `And ${count - shown.length} more.`)] : [];
  const title = kind === "first" ? "the first replies" : `${count} of ${benchmark.questions} questions ${kind}`;
  const summary = element("summary", {}, element("b", {}, `${benchmark.name}: ${title}`));
  return element("details", { className: `flips ${kind}`, open: kind !== "gained" }, summary, ...rows, ...more);
}

function changesOf(point, base) {
  const header = ["benchmark", "change", "verdict", "base", "this point", "lost", "gained", "questions"];
  const rows = point.benchmarks.map((one) => {
    const cells = [one.change, one.verdict, one.before, one.after, one.lost?.count, one.gained?.count, one.questions];
    return element(
      "tr", { className: one.verdict === "clearly worse" ? "worse" : "" },
      element("th", {}, `${one.name} (${one.role})`),
      ...cells.map((cell) => element("td", {}, String(cell ?? ""))),
    );
  });
  const head = element("thead", {}, element("tr", {}, ...header.map((title) => element("th", {}, title))));
  const flips = ["first", "lost", "gained"].flatMap((kind) =>
    point.benchmarks.filter((one) => one[kind]?.count).map((one) => flipsOf(one, kind)));
  const { sweep } = document.body.dataset;
  const words = ["arena-ray", "compare", `${sweep}:${point.words}`, `${sweep}:${base.words}`, "--json", "--storage", storage().now];
  return [
    element("h3", {}, point.name),
    element("div", { className: "scroll" }, element("table", {}, head, element("tbody", {}, ...rows))),
    element("p", { className: "note" }, LOST),
    ...flips,
    element("p", { className: "note" }, "To list them all: ", element("code", {}, words.map(quoted).join(" "))),
  ];
}

class Arena {
  constructor(section) {
    Object.assign(this, dataIn(section), { section, words: [], kind: "", onFilter: [] });
    this.picker = section.querySelector(".picker select");
    this.picker.append(...this.points.map(({ name }, place) => element("option", { value: place }, name)).slice(1));
    this.picker.onchange = () => this.show(Number(this.picker.value));
    for (const button of section.querySelectorAll(".picker button")) button.onclick = () => this.show(this[button.name]);
    this.rows = [...section.querySelectorAll('[data-name="points"] tbody tr')];
    this.rows.forEach((row, place) => { row.onclick = () => this.open(place); });
    this.forms = [...section.querySelectorAll(".filters")];
    for (const form of this.forms) {
      form.oninput = () => this.filter(form.words.value, form.kind.value);
      form.onsubmit = (event) => event.preventDefault();
    }
    this.show(this.recommended ?? this.worst);
  }

  // A setting must match whole, so that `rank=8` does not find `rank=80`. The base, which is first, always shows.
  shows(place) {
    const point = this.points[place];
    const own = point.name.toLowerCase().split(/[\s,]+/);
    const has = (word) => own.some((other) => (/=./.test(word) ? other === word : other.startsWith(word)));
    return place === 0 || (this.words.every(has) && (!this.kind || point[this.kind]));
  }

  filter(text, kind) {
    Object.assign(this, { words: text.toLowerCase().split(/[\s,]+/).filter(Boolean), kind });
    this.rows.forEach((row, place) => { row.hidden = !this.shows(place); });
    const shown = this.rows.filter((row) => !row.hidden).length;
    for (const form of this.forms) {
      if (form.words.value !== text) form.words.value = text;
      form.kind.value = kind;
      form.querySelector("output").value = `${shown - 1} of ${this.rows.length - 1} points`;
    }
    this.onFilter.forEach((redraw) => redraw());
  }

  show(place) {
    this.picker.value = place;
    this.section.querySelector(".changes").replaceChildren(...changesOf(this.points[place], this.points[0]));
  }

  open(place) {
    if (!place) return;
    this.show(place);
    this.section.querySelector(".forgotten").previousElementSibling.scrollIntoView();
  }
}

document.querySelectorAll(".export code").forEach(followStore);
for (const section of document.querySelectorAll(".arena:has(.forgotten)")) {
  const arena = new Arena(section);
  section.querySelectorAll("figure").forEach((figure) => setUpChart(figure, arena));
}
