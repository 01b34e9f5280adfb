// The controls: attaching files, asking, stopping, and saying what went wrong.

import * as server from "./server.js";
import { Turn, count, showFile, userMessage } from "./transcript.js";
import * as webcam from "./webcam.js";

const $ = (id) => document.getElementById(id);
const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

const RECONNECT_SECONDS = 2;
const DEFAULT_QUESTION = $("question").defaultValue;

let model = null; // the server's description of its model
let attached = []; // the files for the next question
let attaching = Promise.resolve(); // files are added one at a time, in order
let running = null; // the AbortController of the question or live loop under way
let reconnecting = null; // a timer

// The server

// This runs before each question and on each focus, as the server may have been restarted with another model.
async function refreshModel() {
  clearTimeout(reconnecting);
  try {
    model = await server.describeModel();
    $("model").textContent = `${model.id} · ${model.device} · ${count(model.context_size)} tokens of context`;
    $("key-form").hidden = true;
    if (["unreachable", "invalid_api_key"].includes($("problem").dataset.kind)) clearProblem();
  } catch (error) {
    model = null;
    $("model").textContent = "Not connected";
    if (error.kind !== "invalid_api_key") reconnecting = setTimeout(refreshQuietly, RECONNECT_SECONDS * 1000);
    throw error;
  }
}

const refreshQuietly = () => refreshModel().catch((error) => error.kind === "invalid_api_key" && showProblem(error));

function showProblem(error) {
  const isFull = ["context_length_exceeded", "too_many_images", "request_too_large"].includes(error.kind);
  const advice = isFull && Turn.all.length ? " Earlier turns count too, so a new conversation may help." : "";
  Object.assign($("problem"), { textContent: error.message + advice, hidden: false });
  $("problem").dataset.kind = error.kind;
  if (error.kind === "unreachable") refreshQuietly();
  if (error.kind === "invalid_api_key") {
    $("key-form").hidden = false;
    $("key").focus();
  }
}

function clearProblem() {
  $("problem").hidden = true;
  delete $("problem").dataset.kind;
}

// Files

const readAsDataURL = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("It cannot be opened."));
    reader.readAsDataURL(file);
  });

function attach(files) {
  const given = [...files];
  attaching = attaching.then(async () => {
    clearProblem();
    const refusals = [];
    for (const file of given) {
      try {
        const url = await readAsDataURL(file);
        const { preview, format, pages } = await server.preview(url);
        setAttached([...attached, { name: file.name, url, preview, pages: format === "PDF" || pages > 1 ? pages : 0 }]);
        if (webcam.isOpen()) stop();
      } catch (error) {
        // The server's message for a file that is not a picture is meant for programmers.
        const isNoPicture = error.message.startsWith("Cannot find a picture");
        const reason = isNoPicture ? "It is not a picture or a PDF." : error.message.replace("the data URL", "it");
        refusals.push(`${file.name} was not added. ${reason}`);
        showProblem(new server.Failure(refusals.join("\n"), error.kind));
      }
    }
  });
}

function setAttached(files) {
  attached = files;
  const remove = (file) => () => setAttached(attached.filter((other) => other !== file));
  $("tray").replaceChildren(...files.map((file) => showFile(file, remove(file))));
}

// Asking

const CUT_SHORT = { length: "Cut short at the token limit", repetition: "Stopped, as it began to repeat itself" };

function settings() {
  // The field may be blank, or half typed while the live loop runs.
  const limit = $("length").validity.valid && Number($("length").value);
  return { max_tokens: limit || null, reasoning_effort: $("think").checked ? "medium" : "none" };
}

// Streams an answer into `turn`, and returns its finish reason. Calls `onFirstWords` just before any text is shown.
async function answer(turn, messages, signal, onFirstWords) {
  let timings, reason;
  for await (const chunk of server.complete({ messages, ...settings() }, signal)) {
    const [choice] = chunk.choices;
    if (choice?.delta.content || choice?.delta.reasoning_content || choice?.finish_reason) {
      onFirstWords?.();
      onFirstWords = null;
      turn.add(choice.delta);
    }
    if (chunk.timings) [timings, reason] = [chunk.timings, choice.native_finish_reason ?? choice.finish_reason];
    if (chunk.usage) turn.showFigures(chunk.usage, timings);
  }
  return reason;
}

async function ask(signal) {
  // Wait for the files that are being added. If one is refused, the question must not be sent without it.
  await attaching;
  if (!$("problem").hidden) return;
  await refreshModel();
  signal.throwIfAborted();
  const question = { files: attached, text: $("question").value.trim(), detail: $("detail").value };
  // With no picture, a model describes one that it has made up.
  if (model.vision_device && !attached.length && !Turn.all.length) throw new Error("Add a picture or a PDF first.");
  if (!question.text && !attached.length) throw new Error("Type a question first.");

  const messages = [...Turn.all.flatMap((turn) => turn.messages), userMessage(question)];
  const turn = new Turn(question);
  setAttached([]);
  $("question").value = "";
  turn.showState("Looking…", true);
  try {
    const reason = await answer(turn, messages, signal, () => turn.showState("", true));
    turn.showState(CUT_SHORT[reason] ?? "");
  } catch (error) {
    turn.showState(signal.aborted ? "Stopped" : "Broken off");
    // A question that got no answer goes back to where it was typed.
    if (!turn.answer && !turn.reasoning && Turn.all.includes(turn)) {
      turn.remove();
      setAttached([...question.files, ...attached]);
      $("question").value ||= question.text;
    }
    throw error;
  }
}

// Each frame is asked about on its own. The last one stays in the conversation, with its answer.
async function watch(signal) {
  let turn = null;
  try {
    await webcam.open(stop);
    $("webcam").textContent = "Stop the webcam";
    $("question").value ||= DEFAULT_QUESTION;
    for (;;) {
      signal.throwIfAborted();
      const frame = !document.hidden && webcam.grabFrame($("detail").value);
      if (!frame) {
        await pause(0.1);
        continue;
      }
      const question = { files: [frame], text: $("question").value, detail: $("detail").value };
      turn ??= new Turn(question);
      turn.showState("Watching", true);
      // A frame and its answer stay up until the next answer has words.
      await answer(turn, [userMessage(question)], signal, () => turn.begin(question)).catch((error) =>
        error.kind === "server_busy" ? pause(1) : Promise.reject(error),
      );
    }
  } finally {
    webcam.close();
    $("webcam").textContent = "Start the webcam";
    turn?.showState("Stopped");
    if (turn && !turn.answer && !turn.reasoning) turn.remove();
  }
}

async function run(task) {
  if (running) return;
  const { signal } = (running = new AbortController());
  clearProblem();
  showRunning(task);
  try {
    // Stop takes effect at once, whatever the task is waiting for.
    await Promise.race([task(signal), new Promise((resolve) => (signal.onabort = resolve))]);
  } catch (error) {
    if (!signal.aborted) showProblem(error);
  }
  running = null;
  showRunning();
}

const stop = () => running?.abort();

// Ask and Stop are two buttons, so that a double click cannot do both.
function showRunning(task) {
  const hadFocus = [$("ask"), $("stop")].includes(document.activeElement);
  $("ask").disabled = Boolean(running);
  $("stop").disabled = !running;
  $("webcam").disabled = Boolean(running) && task !== watch;
  if (hadFocus) $("question").focus();
}

// Controls

$("choose").onclick = $("hint").onclick = () => $("file").click();
$("webcam").onclick = () => (webcam.isOpen() ? stop() : run(watch));
$("stop").onclick = stop;
$("restart").onclick = () => {
  stop();
  for (const turn of Turn.all) turn.remove();
  $("question").value ||= DEFAULT_QUESTION;
  clearProblem();
};
$("file").onchange = ({ target }) => {
  attach(target.files);
  target.value = ""; // or choosing the same file again would do nothing
};
$("form").onsubmit = (event) => {
  event.preventDefault();
  run(ask);
};
$("key-form").onsubmit = async (event) => {
  event.preventDefault();
  try {
    server.setKey($("key").value);
    await refreshModel();
  } catch (error) {
    showProblem(error);
  }
};
$("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("form").requestSubmit();
};
document.onkeydown = (event) => {
  if (event.key === "Escape") stop();
};
document.onpaste = (event) => {
  if (!event.clipboardData.files.length) return;
  event.preventDefault();
  attach(event.clipboardData.files);
};
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  if (event.dataTransfer.files.length) attach(event.dataTransfer.files);
  else showProblem(new Error("That was no file. Copy the picture and paste it, or save it first."));
};
window.onfocus = refreshQuietly;

refreshModel().catch(showProblem);
