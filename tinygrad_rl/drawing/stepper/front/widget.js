// Starts the front end in a notebook, as an anywidget.
import { mount } from "./app.js";
import { Channel } from "./connections.js";
import { element } from "./dom.js";

function render({ model, el }) {
  const style = `height: ${model.get("state").lab.world ? 760 : 640}px`;
  // Without that attribute, JupyterLab would take the keys for its own shortcuts.
  const host = element("div", { "data-lm-suppress-shortcuts": true, style });
  el.append(host);
  const channel = new Channel(model.get("state"), (request) => model.send(request));
  model.on("change:state", () => channel.receive({ state: model.get("state") }));
  model.on("msg:custom", (answer) => channel.receive(answer));
  const { jpThemeLight, vscodeThemeKind } = document.body.dataset;
  const isDark = jpThemeLight ? jpThemeLight === "false" : vscodeThemeKind?.includes("dark");
  mount(host, channel, { embedded: true, isDark });
}

export default { render };
