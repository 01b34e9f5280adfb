// Keeping in touch with the server: its key, the choice among its models, and reconnecting.

import { clearProblem, problemKind, showProblem, whileWaiting } from "./notices.js";
import * as server from "./server.js";
import { count } from "./transcript.js";

const $ = (id) => document.getElementById(id);

const RECONNECT_SECONDS = 2;
const SLOW_SECONDS = 1;
// These kinds of problem are over as soon as the server answers again.
const PASSING = ["unreachable", "model_closed", "invalid_api_key", "no_model"];

let models = []; // the server's description of each model that writes answers
let reconnecting = null; // a timer

export const chosenModel = () => models.find(({ id }) => id === $("choice").value);

// This runs before each question and on each focus, as the server may have been restarted with other models.
export async function refresh() {
  clearTimeout(reconnecting);
  try {
    models = await whileWaiting(server.listModels(), "Waiting for the server…", SLOW_SECONDS);
  } catch (error) {
    $("model").textContent = "Not connected";
    clearTimeout(reconnecting);
    if (error.kind !== "invalid_api_key") reconnecting = setTimeout(refreshQuietly, RECONNECT_SECONDS * 1000);
    throw error;
  }
  showModels();
  if ($("key-form").contains(document.activeElement)) $("question").focus();
  $("key-form").hidden = true;
  if (PASSING.includes(problemKind())) clearProblem();
}

export const refreshQuietly = () => refresh().catch((error) => error.kind === "invalid_api_key" && report(error));

// Shows a problem. If it is with the connection, this asks for the key or starts to reconnect.
export function report(error) {
  showProblem(error);
  if (error.kind === "invalid_api_key") {
    $("key-form").hidden = false;
    $("key").focus();
  } else if (PASSING.includes(error.kind)) {
    refreshQuietly();
  }
}

function showModels() {
  const names = models.map(({ id }) => id);
  const { options, value: chosen } = $("choice");
  // Replacing the options would close the list while the visitor is choosing from it.
  if (names.join("\n") !== [...options].map(({ value }) => value).join("\n")) {
    $("choice").replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  }
  $("choice").hidden = models.length < 2;
  const { id, device, context_size: context, capabilities } = chosenModel();
  $("model").textContent = `${$("choice").hidden ? `${id} · ` : ""}${device} · ${count(context)} tokens of context`;
  $("think-label").hidden = !capabilities.includes("thinking");
}

$("choice").onchange = showModels;
$("key-form").onsubmit = async (event) => {
  event.preventDefault();
  try {
    server.setKey($("key").value);
    await refresh();
  } catch (error) {
    report(error);
  }
};
window.onfocus = refreshQuietly;
