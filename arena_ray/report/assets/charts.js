// Draws the charts of `chart.py` with plotly.js, each when it first comes into view.
"use strict";

const FONT_SIZE = 12;
const MOST_IN_AN_OPEN_KEY = 12;
const GLYPHS = {
  circle: "●", square: "■", diamond: "◆", "triangle-up": "▲", "triangle-down": "▼", cross: "✚", x: "✖", star: "★",
};
const STROKES = { solid: "——", dash: "– –", dashdot: "– ·", dot: "···" };

// Strings among the children become text, never markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function dataIn(parent) {
  return JSON.parse(parent.querySelector(":scope > script").textContent);
}

// Plotly reads tags in its labels, and takes what lies between dollar signs for TeX.
function asText(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("$", "&#36;");
}

function wrapped(text, width) {
  const lines = text.match(new RegExp(`\\S.{0,${width}}(?=\\s|$)|\\S{1,${width}}`, "g")) ?? [];
  return lines.map(asText).join("<br>");
}

function axisOf(axis, values = []) {
  const layout = {
    title: { text: asText(axis.label), standoff: 6, font: { size: FONT_SIZE + 1 } },
    type: axis.log ? "log" : "linear",
    automargin: true,
    zerolinecolor: "#999",
    gridcolor: "#eee",
    nticks: 7,
    exponentformat: "e",
  };
  if (axis.log) layout.dtick = 1;
  if (axis.whole && Math.max(...values) - Math.min(...values) < layout.nticks) layout.dtick = 1;
  if (axis.limits) layout.range = axis.limits;
  if (axis.names.length) {
    const ticktext = axis.names.map((name) => wrapped(name, 20));
    Object.assign(layout, { tickvals: [...axis.names.keys()], ticktext, zeroline: false });
  }
  return layout;
}

// `arena` has the points, and says which of them the filter shows.
function traceOf(series, arena) {
  const { pen, points } = series;
  const kept = [...series.x.keys()].filter((at) => !points.length || arena.shows(points[at]));
  const only = (values) => kept.map((at) => values[at]);
  const trace = { x: only(series.x), y: only(series.y), yaxis: series.on_right ? "y2" : "y", hoverinfo: "skip" };
  if (pen.fill === "area") return { ...trace, mode: "none", fill: "toself", fillcolor: `${pen.colour}1f` };
  Object.assign(trace, {
    mode: [pen.line && "lines", pen.marker && "markers", series.notes.length && "text"].filter(Boolean).join("+"),
    line: { color: pen.colour, dash: pen.line ?? "solid", width: 1.3 * pen.width },
    marker: {
      color: pen.colour,
      size: 1.7 * pen.size,
      symbol: `${pen.marker ?? "circle"}${pen.fill === "none" ? "-open" : ""}`,
      line: { width: pen.fill === "none" ? 2 : 0 },
    },
    text: only(series.notes).map((note) => asText(note ?? "")),
    textposition: "top right",
    textfont: { color: pen.colour, size: FONT_SIZE },
    cliponaxis: false,
  });
  if (points.length) {
    const described = only(points).map((place) => arena.points[place]);
    const hovertext = described.map(({ name, scores }) => [`<b>${wrapped(name, 36)}</b>`, ...scores].join("<br>"));
    return { ...trace, customdata: only(points), hovertext, hoverinfo: "text" };
  }
  return series.x.length > 1 && pen.width < 2 ? { ...trace, hovertext: wrapped(pen.label, 36), hoverinfo: "x+y+text" } : trace;
}

function keyOf(chart) {
  const pens = new Map(chart.panels.flatMap(({ series }) => series.map(({ pen }) => [pen.label, pen])));
  pens.delete("");
  const entries = [...pens.values()].map((pen) => {
    const glyph = { area: "█", none: "◯", marker: GLYPHS[pen.marker] ?? "" }[pen.fill];
    const sample = element("i", {}, glyph + (STROKES[pen.line] ?? ""));
    sample.style.color = pen.fill === "area" ? `${pen.colour}30` : pen.colour;
    return element("span", {}, sample, pen.label);
  });
  const key = element("div", { className: "key" }, ...entries);
  const summary = element("summary", { className: "note" }, `Key to its ${entries.length} marks`);
  return entries.length > MOST_IN_AN_OPEN_KEY ? element("details", {}, summary, key) : key;
}

function drawPanel(plot, panel, arena) {
  const layout = {
    xaxis: axisOf(panel.x, panel.series.flatMap(({ x }) => [x[0], x.at(-1)])),
    yaxis: axisOf(panel.y),
    margin: { l: 10, r: 14, t: 14, b: 10 },
    font: { size: FONT_SIZE, family: "system-ui, sans-serif" },
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { bgcolor: "#fff", font: { size: FONT_SIZE + 1, color: "#1c1c1c" }, align: "left" },
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must still scroll the page
  };
  if (panel.right) {
    layout.yaxis2 = { ...axisOf(panel.right), overlaying: "y", side: "right", showgrid: false, tickmode: "auto" };
  }
  const traces = panel.series.map((series) => traceOf(series, arena));
  return Plotly.react(plot, traces, layout, { displayModeBar: false, responsive: true, showTips: false });
}

function setUpChart(figure, arena) {
  const chart = dataIn(figure);
  const panels = figure.querySelector(".panels");
  panels.after(keyOf(chart));
  for (const panel of chart.panels) {
    const plot = element("div", { className: "plot" });
    if (panel.y.names.length) plot.style.height = `${70 + 44 * panel.y.names.length}px`;
    const title = panel.title ? [element("h4", {}, panel.title)] : [];
    panels.append(element("div", { className: "panel" }, ...title, plot));
    const watcher = new IntersectionObserver(async (changes) => {
      if (!changes.some((change) => change.isIntersecting)) return;
      watcher.disconnect();
      await drawPanel(plot, panel, arena);
      if (panel.series.some(({ points }) => points.length)) {
        plot.on("plotly_click", ({ points: [mark] }) => arena.open(mark.customdata));
        arena.onFilter.push(() => drawPanel(plot, panel, arena));
      }
    }, { rootMargin: "600px" });
    watcher.observe(plot);
  }
}
