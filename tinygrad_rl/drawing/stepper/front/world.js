// The world beside the network, and the learning curve.
import { element, shape } from "./dom.js";

const CELL = 100;
/** Where each action's number stands in a cell: up, right, down and left. */
const SIDES = [[0, -35, "middle"], [46, 0, "end"], [0, 35, "middle"], [-46, 0, "start"]];

/** A number's colour: its sign gives the hue, and its share of the largest the depth. */
const tint = (share) =>
  `color-mix(in srgb, var(--${share < 0 ? "negative" : "positive"}) ${48 * Math.abs(share)}%, var(--paper))`;

function cellOf(cell, mode, action) {
  const group = shape("g", {
    class: `cell ${cell.kind}`,
    transform: `translate(${CELL * (cell.column + 0.5)} ${CELL * (cell.row + 0.5)})`,
  });
  const square = (kind, half) =>
    shape("rect", { class: kind, x: -half, y: -half, width: 2 * half, height: 2 * half });
  group.append(square("ground", 50));
  if (cell.label) group.append(shape("text", { class: "outcome" }, cell.label));
  cell[mode]?.forEach(({ text, share }, k) => {
    const [x, y, anchor] = SIDES[k];
    const taken = cell.isState && k === action ? "taken" : "";
    const wedge = { d: "M0 0L-50-50H50Z", transform: `rotate(${90 * k})`, class: "wedge" };
    group.append(
      shape("path", { ...wedge, style: `fill: ${tint(share)}` }),
      shape("text", { x, y, "text-anchor": anchor, class: `answer ${taken}` }, text),
    );
  });
  if (cell.isState) group.append(shape("circle", { class: "walker", r: 10 }));
  if (cell[mode]) {
    const turn = `rotate(${90 * cell.best})`;
    group.append(shape("path", { class: "policy", d: "M0-8L6 6L0 3L-6 6Z", transform: turn }));
  }
  group.append(square("outline", 50));
  if (cell.isState || cell.isNext) group.append(square(cell.isState ? "state" : "next", 48));
  return group;
}

function gridOf(world, mode) {
  const box = `0 0 ${CELL * world.columns} ${CELL * world.rows}`;
  const cells = world.cells.map((cell) => cellOf(cell, mode, world.action));
  return [shape("svg", { viewBox: box, role: "img", "aria-label": world.name }, ...cells)];
}

function statesOf(world, mode) {
  const rowOf = (state, number) => {
    const cells = state[mode].map(({ text, share }, k) => {
      const marks = `${k === state.best ? "best" : ""} ${!number && k === world.action ? "taken" : ""}`;
      const style = `background: ${tint(share)}`;
      return element("td", { style, class: marks }, element("span", { class: "answer" }, text));
    });
    return element("tr", { title: state.observation }, element("th", {}, state.label), ...cells);
  };
  const heads = world.actions.map((name) => element("th", {}, `a = ${name}`));
  return [
    ...(world.frame ? [element("img", { src: world.frame, alt: "The world after the action" })] : []),
    element("p", { class: "observation" }, `s = ${world.states[0].observation}`),
    element("p", { class: "observation" }, `s′ = ${world.states[1].observation}`),
    element("table", {}, element("tr", {}, element("th"), ...heads), ...world.states.map(rowOf)),
  ];
}

/** `mode` is "values" or "changes". */
export function drawWorld(node, world, mode) {
  node.replaceChildren(...(world.cells ? gridOf : statesOf)(world, mode));
}

/** The points come as shares of the width and of the height. */
export function drawCurve(node, { name, points, low, high, now }) {
  const line = points.map(([x, y]) => `${x},${1 - y}`).join(" ");
  const plot = shape(
    "svg",
    { viewBox: "0 0 1 1", preserveAspectRatio: "none", role: "img", "aria-label": name },
    shape("line", { x1: now, x2: now, y1: 0, y2: 1 }),
    shape("polyline", { points: line }),
  );
  const range = element("span", { class: "answer" }, points.length > 1 ? `${low} to ${high}` : "");
  node.replaceChildren(element("p", { class: "soft" }, name, range), plot);
}
