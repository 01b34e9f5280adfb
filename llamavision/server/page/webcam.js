// The webcam, and single frames from it.

const video = document.getElementById("video");

export const isOpen = () => Boolean(video.srcObject);

// `onEnded` is called if the camera is unplugged, or its permission is withdrawn.
export async function open(onEnded) {
  if (!navigator.mediaDevices) {
    throw new Error("Browsers allow the webcam only on localhost or https. Add a picture instead.");
  }
  const stream = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } }).catch((error) => {
    throw new Error(`The webcam cannot be used: ${error.message}.`);
  });
  close();
  video.srcObject = stream;
  video.hidden = false;
  stream.getVideoTracks()[0].onended = onEnded;
}

export function close() {
  for (const track of video.srcObject?.getTracks() ?? []) track.stop();
  video.srcObject = null;
  video.hidden = true;
}

// Returns null until the camera has a picture.
export function grabFrame(detail) {
  const { videoWidth: width, videoHeight: height } = video;
  if (!width) return null;
  // 512 pixels is one tile of the smallest models, which keeps the live loop quick.
  const scale = detail === "high" ? 1 : Math.min(1, 512 / Math.max(width, height));
  const canvas = Object.assign(document.createElement("canvas"), { width: width * scale, height: height * scale });
  canvas.getContext("2d").drawImage(video, 0, 0, canvas.width, canvas.height);
  const url = canvas.toDataURL("image/jpeg", 0.9);
  return { name: "Webcam", url, preview: url };
}
