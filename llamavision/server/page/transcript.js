// The conversation's turns: what is shown of each, and the messages that it stands for.
// What the server sends, and a file's name, only ever go into `textContent` and attributes.

export const count = (number) => Math.round(number).toLocaleString();
const time = (seconds) => (seconds < 1 ? `${count(seconds * 1000)} ms` : `${seconds.toFixed(2)} s`);

const FIGURES = {
  "Prompt tokens": (usage) => count(usage.prompt_tokens),
  "From images": (usage) => count(usage.prompt_tokens_details.image_tokens),
  Cached: (usage) => count(usage.prompt_tokens_details.cached_tokens),
  "Answer tokens": (usage) => count(usage.completion_tokens),
  Encoding: (_, timings) => time(timings.encode),
  "First token": (_, timings) => time(timings.first_token),
  Total: (_, timings) => time(timings.total),
  // The first token comes with the prompt, so it has no part in the time spent generating.
  "Tokens a second": ({ completion_tokens: n }, timings) => (n > 1 ? count((n - 1) / timings.generate) : "–"),
};

const scroller = document.getElementById("scroller");
const list = document.getElementById("turns");
const fromTemplate = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);
const element = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });

// The view follows the end of the conversation, unless the reader has scrolled up from it.
let follows = true;
let lastTop = 0;
scroller.onscroll = () => {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  follows = isAtEnd || (follows && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};
const growth = new ResizeObserver(() => {
  if (follows) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
});
growth.observe(list);
growth.observe(scroller);

// A file has a `name`, its data `url`, a `preview`, and `pages` if it is a document.
export function showFile(file, remove) {
  const item = fromTemplate("file-template");
  const [image, caption, button] = item.children;
  Object.assign(image, { src: file.preview, alt: file.name });
  caption.textContent = item.title = file.pages > 1 ? `${file.name}, ${file.pages} pages` : file.name;
  Object.assign(button, { hidden: !remove, onclick: remove, ariaLabel: `Remove ${file.name}` });
  return item;
}

export function userMessage({ files, text, detail }) {
  const part = ({ url, pages }) =>
    pages ? { type: "file", file: { file_data: url, detail } } : { type: "image_url", image_url: { url, detail } };
  return { role: "user", content: [...files.map(part), { type: "text", text }] };
}

export class Turn {
  static all = [];
  #article = fromTemplate("turn-template");
  #isLeftOut = false;

  constructor(question) {
    this.begin(question);
    Turn.all.push(this);
    list.append(this.#article);
    follows = true;
  }

  // Shows a question with no answer yet. The webcam's turn begins again for each frame.
  begin(question) {
    this.question = question;
    this.answer = this.reasoning = "";
    this.#find(".files").replaceChildren(...question.files.map((file) => showFile(file)));
    this.#find(".question").textContent = question.text;
    this.#find(".answer").textContent = this.#find(".reasoning").textContent = "";
    this.#find("details").hidden = true;
  }

  add({ content = "", reasoning_content: reasoning = "" }) {
    this.answer += content;
    this.reasoning += reasoning;
    if (content) this.#find(".answer").append(content);
    if (reasoning) this.#find(".reasoning").append(reasoning);
    this.#find("details").hidden = !this.reasoning;
  }

  showFigures(usage, timings) {
    const rows = Object.entries(FIGURES).map(([name, figure]) => {
      const row = document.createElement("div");
      row.append(element("dt", name), element("dd", figure(usage, timings)));
      return row;
    });
    this.#find("dl").replaceChildren(...rows);
    this.#find("dl").hidden = false;
  }

  showState(state, isBusy = false) {
    this.#find(".state").textContent = state;
    this.#find(".answer").ariaBusy = isBusy;
  }

  // The turn stays in view, with a button to ask it again, but later questions are sent without it.
  leaveOut(retry) {
    this.#isLeftOut = true;
    Object.assign(this.#find(".retry"), { hidden: false, onclick: retry });
  }

  // The messages that go before a new question.
  static get history() {
    return Turn.all
      .filter((turn) => !turn.#isLeftOut)
      .flatMap(({ question, answer, reasoning }) => [
        userMessage(question),
        { role: "assistant", content: answer, reasoning_content: reasoning },
      ]);
  }

  remove() {
    Turn.all = Turn.all.filter((turn) => turn !== this);
    this.#article.remove();
  }

  #find(selector) {
    return this.#article.querySelector(selector);
  }
}
