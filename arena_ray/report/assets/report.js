"use strict";

// A report that is opened from its store's folder knows where that store is now.
const ending = `/sweeps/${document.body.dataset.sweep}/report.html`;
const path = location.protocol === "file:" ? decodeURIComponent(location.pathname) : "";
const store = path.endsWith(ending) ? path.slice(0, -ending.length) : document.body.dataset.storage;

for (const code of document.querySelectorAll(".export code")) {
  if (store !== document.body.dataset.storage) {
    const quoted = `'${store.replaceAll("'", `'"'"'`)}'`;
    code.textContent = code.textContent.replace(/(?<= --storage ).*(?= --out )/, () => quoted);
  }
  code.nextElementSibling.onclick = async ({ target }) => {
    for (const button of document.querySelectorAll(".export button")) button.textContent = "Copy";
    getSelection().selectAllChildren(code);
    await navigator.clipboard?.writeText(code.textContent).then(() => { target.textContent = "Copied"; }, () => {});
  };
}

// "LoRA alpha 1.0" has the words `lora` and `alpha=1`.
function wordsOf(text) {
  const joined = text.toLowerCase().replace(/([a-z_])(?:\s*=\s*|\s+)(\d*\.?\d+(?:e-?\d+)?)\b/g, (_, end, value) => `${end}=${+value}`);
  return joined.split(/[\s,()]+/).filter(Boolean);
}

// A setting must match whole, so that `rank=8` does not find `rank=80`. The base, which is first, always shows.
function filter(arena) {
  const wanted = wordsOf(arena.querySelector("input").value);
  const shown = [...arena.querySelectorAll("tr[data-words]")].map((row, place) => {
    const own = wordsOf(row.dataset.words);
    const fits = (word, other) => (/=./.test(word) ? other === word : other.startsWith(word) || other.endsWith(`=${word}`));
    return !place || wanted.every((word) => own.some((other) => fits(word, other)));
  });
  for (const one of arena.querySelectorAll("[data-place]")) one.classList.toggle("hidden", !shown[one.dataset.place]);
  arena.querySelector("output").value = `${shown.filter(Boolean).length - 1} of ${shown.length - 1}`;
}

for (const arena of document.querySelectorAll(".arena:has(input)")) {
  arena.querySelector("input").oninput = () => filter(arena);
  addEventListener("pageshow", () => setTimeout(filter, 0, arena)); // once the browser has put back what was typed
}
