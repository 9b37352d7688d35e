// The stepper. Every number and formula was written by Python: this only shows and hides them.
"use strict";

const byId = (id) => document.getElementById(id);
const { steps, weights, inks, plain, findings, chosen } = JSON.parse(byId("data").textContent);
const svg = document.querySelector("#stage svg");

/** Return the SVG groups of a box, or of an arrow and its label. */
const groupsOf = (id) => [byId(id), byId(`${id}_label`)].filter(Boolean);

/** Give a class to these parts of the picture, and take it from all others. */
function mark(name, ids) {
  svg.querySelectorAll(`.${name}`).forEach((group) => group.classList.remove(name));
  ids.flatMap(groupsOf).forEach((group) => group.classList.add(name));
}

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function preparePicture() {
  for (const [role, ink] of Object.entries(inks)) {
    svg.querySelectorAll(`text[fill="${ink}"]`).forEach((text) => text.classList.add(role));
  }
  svg.querySelectorAll('[id$="_label"]').forEach((label) => label.classList.add("label"));
  mark("plain", plain);
  mark("finding", findings);
  mark("clickable", weights.map((weight) => weight.part));
  // A thin line is hard to hit, so each gets a wide twin, which is also its highlighter stroke.
  for (const line of svg.querySelectorAll(".edge > path")) {
    const grip = line.cloneNode();
    grip.removeAttribute("stroke-dasharray");
    grip.classList.add("grip");
    line.before(grip);
  }
}

// Stepping

let position = 0;

function goTo(wanted) {
  position = Math.max(0, Math.min(steps.length - 1, wanted));
  const step = steps[position];
  const later = steps.slice(position + 1);
  mark("no-value", later.filter((s) => !s.backward).flatMap((s) => s.finds));
  mark("no-gradient", later.filter((s) => s.backward).flatMap((s) => s.finds));
  mark("found", step.finds);
  mark("read", step.reads);

  document.body.classList.toggle("backward", step.backward);
  byId("phase").textContent = step.backward ? "Backward" : "Forward";
  byId("step-title").textContent = step.title;
  byId("step-lines").replaceChildren(
    ...(step.note ? [element("div", step.note, "prose")] : []),
    ...step.lines.flatMap(({ symbol, text }) => [
      element("div", symbol, "symbol"),
      element("div", `= ${text}`),
    ]),
  );
  byId("counter").textContent = `Step ${position} of ${steps.length - 1}`;
  byId("progress").value = position;
  byId("first").disabled = byId("previous").disabled = position === 0;
  byId("last").disabled = byId("next").disabled = position === steps.length - 1;
}

// Derivations

function choose(number) {
  const weight = weights[number];
  byId("weights").value = weight ? number : "";
  byId("hint").hidden = Boolean(weight);
  byId("derivation-text").innerHTML = weight ? weight.html : ""; // Python escaped every name
  mark("chosen", weight ? [weight.part] : []);
  mark("on-path", weight ? weight.parts : []);

  const buttons = (weight ? weight.paths : []).map((path) => {
    const button = element("button", path.text);
    button.setAttribute("aria-pressed", false);
    button.onclick = () => {
      const alone = button.getAttribute("aria-pressed") === "false";
      buttons.forEach((other) => other.setAttribute("aria-pressed", alone && other === button));
      mark("on-path", alone ? path.parts : weight.parts);
    };
    return button;
  });
  byId("paths").replaceChildren(...buttons);
}

/** Choose the weight of a box or arrow. Where it has several, each click takes the next. */
function chooseAt(target) {
  const part = target.closest(".clickable")?.id.replace(/_label$/, "");
  const own = [...weights.keys()].filter((number) => weights[number].part === part);
  const present = own.indexOf(parseInt(byId("weights").value));
  choose(own[(present + 1) % own.length]);
}

// Pan and zoom

const view = svg.viewBox.baseVal;
const whole = { x: view.x, y: view.y, width: view.width, height: view.height };
const inPicture = (event) =>
  new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
const fit = () => Object.assign(view, whole);

function zoom(factor, centre = { x: view.x + view.width / 2, y: view.y + view.height / 2 }) {
  const shrink = Math.max(100, Math.min(4 * whole.width, view.width / factor)) / view.width;
  view.x = centre.x - (centre.x - view.x) * shrink;
  view.y = centre.y - (centre.y - view.y) * shrink;
  view.width *= shrink;
  view.height *= shrink;
}

let press = null;

svg.onpointerdown = (down) => {
  if (down.button === 0) press = { down, held: inPicture(down), dragged: false };
};
window.onpointermove = (move) => {
  if (!press) return;
  press.dragged ||= Math.hypot(move.x - press.down.x, move.y - press.down.y) > 4;
  if (!press.dragged) return;
  const now = inPicture(move);
  view.x += press.held.x - now.x;
  view.y += press.held.y - now.y;
};
window.onpointerup = () => {
  if (press && !press.dragged) chooseAt(press.down.target);
  press = null;
};
window.onpointercancel = () => (press = null);
svg.onwheel = (wheel) => {
  wheel.preventDefault();
  zoom(Math.exp(-wheel.deltaY / 500), inPicture(wheel));
};

// Buttons and keys

const controls = [
  ["first", ["Home"], () => goTo(0)],
  ["previous", ["ArrowLeft", "PageUp"], () => goTo(position - 1)],
  ["next", ["ArrowRight", "PageDown"], () => goTo(position + 1)],
  ["last", ["End"], () => goTo(steps.length)],
  ["zoom-in", ["+", "="], () => zoom(1.25)],
  ["zoom-out", ["-"], () => zoom(0.8)],
  ["fit", ["0"], fit],
  [null, ["Escape"], () => choose(null)],
];
for (const [id, , action] of controls) {
  if (id) byId(id).onclick = action;
}
document.onkeydown = (event) => {
  const control = controls.find(([, keys]) => keys.includes(event.key));
  if (!control || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  control[2]();
};
byId("progress").max = steps.length - 1;
byId("progress").oninput = (event) => goTo(Number(event.target.value));
byId("weights").append(...weights.map((weight, number) => new Option(weight.name, number)));
byId("weights").onchange = (event) => choose(event.target.value);
byId("derivation").hidden = weights.length === 0;

preparePicture();
goTo(0);
choose(chosen);
