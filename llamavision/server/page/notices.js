// What the page says above the question: a problem, the files that were refused, and what it is waiting for.

const $ = (id) => document.getElementById(id);
const show = (id, lines) => Object.assign($(id), { textContent: lines.join("\n"), hidden: !lines.length });

let problem = null;
const refusals = new Map(); // by the file's name
const waits = new Set();

export function showProblem(error) {
  problem = error;
  show("problem", error ? [error.message] : []);
}

export const clearProblem = () => showProblem(null);
export const problemKind = () => problem?.kind;

// A refusal stays until that file is added after all, or until `clearRefusals`.
export function setRefusal(name, reason) {
  if (reason) refusals.set(name, `${name} was not added. ${reason}`);
  else refusals.delete(name);
  show("refusals", [...refusals.values()]);
}

export function clearRefusals() {
  refusals.clear();
  show("refusals", []);
}

export const hasRefusals = () => refusals.size > 0;

// Shows `text` until `work` settles. With a delay, quick work shows nothing.
export async function whileWaiting(work, text, delaySeconds = 0) {
  const wait = { text };
  const update = () => show("waiting", [...new Set([...waits].map((one) => one.text))]);
  const timer = setTimeout(() => waits.add(wait) && update(), delaySeconds * 1000);
  try {
    return await work;
  } finally {
    clearTimeout(timer);
    waits.delete(wait);
    update();
  }
}
