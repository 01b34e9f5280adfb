// Addresses are relative, so that the page works wherever the app is mounted.
// What the server sends only ever goes into `textContent`.

const $ = (id) => document.getElementById(id);
const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

let picture = null; // a data URL
let camera = null; // a MediaStream
let running = null; // the AbortController of the question or live loop under way

// The server

async function call(path, options = {}) {
  const key = $("key").value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Is it still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    $("key-field").hidden = false;
    $("key").focus();
    throw new Error(key ? "That API key is wrong." : "This server needs its API key.");
  }
  const body = await response.json().catch(() => ({}));
  const error = new Error(body.error?.message ?? `The server answered ${response.status}.`);
  throw Object.assign(error, { busy: response.status === 429 });
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer ended.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

async function showModel() {
  const [model] = (await (await call("v1/models")).json()).data;
  $("model").textContent = `${model.id} · ${model.device} · ${count(model.context_size)} tokens of context`;
  $("problem").hidden = true;
}

// Asking

async function ask(url, signal) {
  const image = url ? [{ type: "image_url", image_url: { url, detail: $("detail").value } }] : [];
  const body = JSON.stringify({
    messages: [{ role: "user", content: [...image, { type: "text", text: $("question").value }] }],
    // The field may be half typed while the live loop runs.
    max_tokens: Number($("length").validity.valid ? $("length").value : $("length").defaultValue),
    reasoning_effort: "none",
    stream: true,
    stream_options: { include_usage: true },
  });
  let text = "";
  let ending = null;
  for await (const chunk of chunksOf(await call("v1/chat/completions", { method: "POST", body, signal }))) {
    signal.throwIfAborted();
    const [choice] = chunk.choices;
    text += choice?.delta.content ?? "";
    // The live loop's last answer stays up until the next one has words.
    if (text || chunk.timings) $("answer").textContent = text;
    if (chunk.timings) ending = { timings: chunk.timings, reason: choice.finish_reason };
    if (chunk.usage) showFigures(chunk.usage, ending.timings);
  }
  return ending.reason;
}

async function askLive(signal) {
  while (!signal.aborted) {
    if (document.hidden || !$("video").videoWidth) {
      await pause(0.1);
      continue;
    }
    await ask(grabFrame(), signal).catch((error) => (error.busy ? pause(1) : Promise.reject(error)));
  }
}

async function start() {
  stop();
  const mine = (running = new AbortController());
  $("problem").hidden = true;
  $("answer").textContent = "";
  showFigures();
  showState(camera ? "Watching" : "Looking…");
  let state = "";
  try {
    const reason = await (camera ? askLive(mine.signal) : ask(picture, mine.signal));
    if (reason === "length") state = "Cut short at the token limit";
  } catch (error) {
    if (!mine.signal.aborted) showProblem(error);
  }
  if (running === mine) stop(state);
}

function stop(state = "Stopped") {
  if (!running) return;
  running.abort();
  running = null;
  showState(state);
}

// Showing

const count = (number) => Math.round(number).toLocaleString();
const time = (seconds) => (seconds < 1 ? `${count(seconds * 1000)} ms` : `${seconds.toFixed(2)} s`);

const FIGURES = {
  "prompt-tokens": (usage) => count(usage.prompt_tokens),
  "image-tokens": (usage) => count(usage.prompt_tokens_details.image_tokens),
  "cached-tokens": (usage) => count(usage.prompt_tokens_details.cached_tokens),
  "answer-tokens": (usage) => count(usage.completion_tokens),
  encode: (_, timings) => time(timings.encode),
  "first-token": (_, timings) => time(timings.first_token),
  total: (_, timings) => time(timings.total),
  // The first token comes with the prompt, so it has no part in the time spent generating.
  speed: ({ completion_tokens: n }, timings) => (n > 1 ? count((n - 1) / timings.generate) : "–"),
};

function showFigures(usage, timings) {
  for (const [id, figure] of Object.entries(FIGURES)) $(id).textContent = usage ? figure(usage, timings) : "–";
}

function showState(state) {
  $("state").textContent = state;
  $("ask").textContent = running ? "Stop" : "Ask";
  $("live").hidden = !(running && camera);
  $("answer").setAttribute("aria-busy", Boolean(running));
}

function showProblem(error) {
  $("problem").textContent = error.message;
  $("problem").hidden = false;
}

function showSource() {
  $("video").hidden = !camera;
  $("picture").hidden = Boolean(camera) || !picture;
  $("hint").hidden = Boolean(camera || picture);
  $("webcam").textContent = camera ? "Stop the webcam" : "Start the webcam";
}

// Pictures

function take(file) {
  if (!file) return;
  const reader = new FileReader();
  reader.onerror = () => showProblem(new Error(`Cannot read ${file.name}.`));
  reader.onload = () => {
    closeCamera();
    $("picture").src = picture = reader.result;
    showSource();
    start();
  };
  reader.readAsDataURL(file);
}

function grabFrame() {
  const { videoWidth: width, videoHeight: height } = $("video");
  // One tile of the smallest models, which keeps the loop quick.
  const scale = $("detail").value === "high" ? 1 : Math.min(1, 512 / Math.max(width, height));
  const canvas = document.createElement("canvas");
  canvas.width = width * scale;
  canvas.height = height * scale;
  canvas.getContext("2d").drawImage($("video"), 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

async function openCamera() {
  if (!navigator.mediaDevices) {
    throw new Error("Browsers allow the webcam only on localhost or https. Choose a picture instead.");
  }
  const wanted = { video: { facingMode: "environment" } };
  const opened = await navigator.mediaDevices.getUserMedia(wanted).catch((error) => {
    throw new Error(`The webcam cannot be used: ${error.message}.`);
  });
  closeCamera();
  $("video").srcObject = camera = opened;
  camera.getVideoTracks()[0].onended = closeCamera;
  showSource();
  start();
}

function closeCamera() {
  if (!camera) return;
  stop();
  for (const track of camera.getTracks()) track.stop();
  $("video").srcObject = camera = null;
  showSource();
}

// Controls

$("choose").onclick = $("hint").onclick = () => $("file").click();
$("webcam").onclick = () => (camera ? closeCamera() : openCamera().catch(showProblem));
$("key").onchange = () => showModel().catch(showProblem);
$("file").onchange = ({ target }) => {
  take(target.files[0]);
  target.value = ""; // or choosing the same file again would do nothing
};
$("form").onsubmit = (event) => {
  event.preventDefault();
  if (running && event.submitter) stop();
  else start();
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
  if (event.clipboardData.files.length) event.preventDefault();
  take(event.clipboardData.files[0]);
};
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  if (event.dataTransfer.files.length) take(event.dataTransfer.files[0]);
  else showProblem(new Error("That was no file. Copy the picture and paste it, or save it first."));
};

showModel().catch(showProblem);
