// Starts the front end in a page of its own: one that the lab serves, or a saved one.
import { mount } from "./app.js";
import { overRecording, overSocket } from "./connections.js";

const saved = JSON.parse(document.getElementById("states").textContent);
const app = document.getElementById("app");
if (saved[0].live) mount(app, overSocket(saved[0]), { memory: sessionStorage });
else mount(app, overRecording(saved));
// Where the focus falls out of the app, as when its element is redrawn, the keys must still work.
document.onkeydown = (event) => {
  if (event.target === document.body) app.shadowRoot.getElementById("frame").onkeydown(event);
};
