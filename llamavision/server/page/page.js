// The controls: asking, watching the webcam, and stopping.

import * as connection from "./connection.js";
import { clearProblem, clearRefusals, hasRefusals } from "./notices.js";
import * as server from "./server.js";
import { Turn, userMessage } from "./transcript.js";
import * as tray from "./tray.js";
import * as webcam from "./webcam.js";

const $ = (id) => document.getElementById(id);
const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

const DEFAULT_QUESTION = $("question").defaultValue;
const CUT_SHORT = { length: "Cut short at the token limit", repetition: "Stopped, as it began to repeat itself" };
const READS_ONLY_TEXT = "This model reads only text, so it cannot be shown pictures.";
// The server has checked each file alone, so an invalid image here means too many pixels in all.
const TOO_MUCH = ["context_length_exceeded", "too_many_images", "request_too_large", "invalid_image"];

let running = null; // the AbortController of the question or live loop under way

// Asking

function settings() {
  // The field may be blank, or half typed while the live loop runs.
  const limit = $("length").validity.valid && Number($("length").value);
  const thinks = $("think").checked && !$("think-label").hidden;
  return { model: connection.chosenModel().id, max_tokens: limit || null, reasoning_effort: thinks ? "medium" : "none" };
}

const waitingState = (usual) => (connection.chosenModel().status.value === "loaded" ? usual : "Loading the model…");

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
  clearRefusals();
  await tray.checked;
  if (hasRefusals()) return;
  await connection.refresh();
  signal.throwIfAborted();
  const question = { files: tray.files, text: $("question").value.trim(), detail: $("detail").value };
  // With no picture, a model describes one that it has made up.
  const needsPicture = connection.chosenModel().vision_device && !Turn.history.length;
  if (needsPicture && !question.files.length) throw new Error("Add a picture or a PDF first.");
  if (!question.text && !question.files.length) throw new Error("Type a question first.");
  checkCanSee(question.files);
  $("question").value = "";
  await send(question, signal);
}

function checkCanSee(files) {
  if (connection.chosenModel().vision_device) return;
  if (files.length) throw new Error(READS_ONLY_TEXT);
  if (Turn.history.some(({ role, content }) => role === "user" && content.length > 1)) {
    throw new Error("This model reads only text, and this conversation has pictures. Start a new one.");
  }
}

function retry(turn) {
  $("question").focus();
  run(async (signal) => {
    await connection.refresh();
    signal.throwIfAborted();
    checkCanSee(turn.question.files);
    turn.remove();
    await send(turn.question, signal);
  });
}

async function send(question, signal) {
  const history = Turn.history;
  const turn = new Turn(question);
  tray.take(question.files);
  turn.showState(waitingState("Looking…"), true);
  try {
    const reason = await answer(turn, [...history, userMessage(question)], signal, () => turn.showState("", true));
    turn.showState(CUT_SHORT[reason] ?? "");
  } catch (error) {
    turn.showState(signal.aborted ? "Stopped" : "Broken off");
    // An answer that the visitor has stopped is kept, as far as it goes.
    if (Turn.all.includes(turn) && !(signal.aborted && turn.answer)) giveUp(turn, signal.aborted);
    const isHistorysFault = history.length && TOO_MUCH.includes(error.kind) && (await fitsAlone(question, signal));
    if (!isHistorysFault) throw error;
    throw new Error("The earlier turns leave no room for this question. Ask it in a new conversation.");
  }
}

// The model will not see this turn, so its files go back to the tray, for the next question.
function giveUp(turn, wasStopped) {
  tray.putBack(turn.question.files);
  // A question that was refused goes back to be mended, unless the next one is being typed.
  if (!wasStopped && !turn.answer && !turn.reasoning && !$("question").value) {
    $("question").value = turn.question.text;
    turn.remove();
  } else {
    turn.leaveOut(() => retry(turn));
  }
}

// Throws the server's error if the question is over a limit even without the earlier turns.
async function fitsAlone(question, signal) {
  const counted = await server.countTokens({ messages: [userMessage(question)], ...settings() }, signal);
  return counted.input_tokens < counted.context_size;
}

// Each frame is asked about on its own. The last whole answer stays in the conversation, with its frame.
async function watch(signal) {
  let turn = null;
  let lastWhole = null;
  try {
    await connection.refresh();
    if (!connection.chosenModel().vision_device) throw new Error(READS_ONLY_TEXT);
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
      turn.showState(lastWhole ? "Watching" : waitingState("Watching"), true);
      try {
        // A frame and its answer stay up until the next answer has words.
        await answer(turn, [userMessage(question)], signal, () => turn.begin(question));
        lastWhole = { question, delta: { content: turn.answer, reasoning_content: turn.reasoning } };
      } catch (error) {
        if (error.kind !== "server_busy") throw error;
        await pause(1);
      }
    }
  } finally {
    webcam.close();
    $("webcam").textContent = "Start the webcam";
    if (lastWhole) {
      turn.begin(lastWhole.question);
      turn.add(lastWhole.delta);
      turn.showState("Stopped");
    } else {
      turn?.remove();
    }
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
    if (!signal.aborted) connection.report(error);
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
  document.body.classList.toggle("running", Boolean(running));
  if (hadFocus) $("question").focus();
}

// Controls

const attach = (files) => tray.attach(files, () => webcam.isOpen() && stop());

$("choose").onclick = $("hint").onclick = () => $("file").click();
$("webcam").onclick = () => (webcam.isOpen() ? stop() : run(watch));
$("stop").onclick = stop;
$("restart").onclick = () => {
  stop();
  for (const turn of Turn.all) turn.remove();
  $("question").value ||= DEFAULT_QUESTION;
  clearProblem();
  clearRefusals();
};
$("file").onchange = ({ target }) => {
  attach(target.files);
  target.value = ""; // or choosing the same file again would do nothing
};
$("form").onsubmit = (event) => {
  event.preventDefault();
  run(ask);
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
  else connection.report(new Error("That was no file. Copy the picture and paste it, or save it first."));
};

connection.refresh().catch(connection.report);
