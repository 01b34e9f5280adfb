// The files for the next question. The server checks each one as it is added.

import { refreshQuietly } from "./connection.js";
import { setRefusal, whileWaiting } from "./notices.js";
import * as server from "./server.js";
import { showFile } from "./transcript.js";

const $ = (id) => document.getElementById(id);

export let files = [];
// Files are added one at a time, in order. This settles when none is left to check.
export let checked = Promise.resolve();

export function attach(given, onAdded) {
  for (const file of given) {
    checked = checked.then(async () => {
      try {
        const described = await whileWaiting(describe(file), `Checking ${file.name}…`);
        show([...files, described]);
        setRefusal(file.name, null);
        onAdded();
      } catch (error) {
        // The server's message for a file that is not a picture is meant for programmers.
        const isNoPicture = error.message.startsWith("Cannot find a picture");
        setRefusal(file.name, isNoPicture ? "It is not a picture or a PDF." : error.message.replace("the data URL", "it"));
        refreshQuietly(); // the cause may be that the server has gone, or needs its key
      }
    });
  }
}

export const take = (taken) => show(files.filter((file) => !taken.includes(file)));
export const putBack = (taken) => show([...new Set([...taken, ...files])]);

async function describe(file) {
  const url = await readAsDataURL(file);
  const { preview, format, pages } = await server.preview(url);
  return { name: file.name, url, preview, pages: format === "PDF" || pages > 1 ? pages : 0 };
}

const readAsDataURL = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("It cannot be opened."));
    reader.readAsDataURL(file);
  });

function show(shown) {
  files = shown;
  $("tray").replaceChildren(...files.map((file, index) => showFile(file, () => remove(index))));
}

function remove(index) {
  take([files[index]]);
  const buttons = $("tray").querySelectorAll("button");
  (buttons[index] ?? buttons[index - 1] ?? $("choose")).focus();
}
