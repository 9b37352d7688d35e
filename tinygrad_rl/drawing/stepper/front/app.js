// The front end of the stepper and of the lab. Python wrote every number and formula that it shows.
import layout from "./layout.html";
import style from "./style.css";
import { Bench } from "./bench.js";
import { complain } from "./dom.js";
import { Stage } from "./stage.js";
import { Steps } from "./steps.js";
import { Weights } from "./weights.js";

const OFFLINE = "The connection is lost. While the lab runs in Python, it keeps all. Trying again…";

/** Return a function that sends one request at a time. Of a drag's many, only the latest waits. */
function requester(connection, $) {
  let waiting = [];
  let busy = false;
  const ask = async (request, control = $("apply")) => {
    const outdated = (other) =>
      other.do === request.do && (other.dragging || ["go", "steps"].includes(other.do));
    waiting = [...waiting.filter(([other]) => !outdated(other)), [request, control]];
    if (busy) return;
    for (busy = true; waiting.length; ) {
      const [next, source] = waiting.shift();
      const refusal = await connection.send(next);
      if (refusal || !["tick", "steps"].includes(next.do)) complain(source, refusal);
      if (refusal && source.type === "text") source.value = source.defaultValue = next.text;
      const goesOn = !refusal && !waiting.length && connection.state.lab.running;
      if (goesOn) waiting.push([{ do: "tick" }, $("run")]);
    }
    busy = false;
  };
  return Object.assign(ask, { isEditWaiting: () => waiting.some(([x]) => x.do === "edit") });
}

function listenToKeys($, keys) {
  $("frame").onkeydown = (event) => {
    const { key, target } = event;
    const typing = target.matches("select, input:not([type=range], [type=checkbox])");
    if (typing && key === "Escape") return $("stage").focus();
    if (key === "Enter" && target.matches("input:not([type=range], [type=checkbox])")) {
      event.preventDefault(); // in JupyterLab, Enter by itself commits nothing
      return target.form ? target.form.requestSubmit() : target.onchange();
    }
    const sliding = target.type === "range" && /^(Arrow|Page|Home|End)/.test(key);
    if (typing || sliding || event.ctrlKey || event.metaKey || event.altKey) return;
    const action = keys[event.shiftKey && key.startsWith("Arrow") ? `Shift+${key}` : key];
    if (!action) return;
    event.preventDefault();
    action();
  };
}

/** Show a connection's states in an element. `memory` keeps the reader's place over a reload. */
export function mount(host, connection, { embedded = false, memory = {}, isDark } = {}) {
  host.replaceChildren();
  const root = host.attachShadow({ mode: "open" }); // keeps a notebook's styles and ids apart
  root.innerHTML = `<style>${style}</style>${layout}`;
  const $ = (id) => root.getElementById(id);
  const { live, lab } = connection.state;
  const kinds = { embedded, "is-live": live, "is-lab": lab, "is-agent": lab?.world };
  for (const [name, on] of Object.entries(kinds)) $("frame").classList.toggle(name, Boolean(on));
  if (lab && !live) [$("apply").textContent, $("undo").textContent] = ["Later", "Earlier"];

  let shown = null;
  let linked = true;
  const ask = requester(connection, $);
  const stage = new Stage($("stage"), (part) => {
    const fold = shown.scene.folds?.[part];
    if (fold) ask({ do: "unfold", name: fold });
    else weights.chooseAt(part);
  });
  const steps = new Steps($, stage, () => {
    memory.step = steps.position;
    memory.practice = steps.practice;
  });
  const weights = new Weights($, stage, live ? ask : null);
  const bench = lab && new Bench($, ask, live);

  function notify() {
    $("notice").textContent = linked ? (shown.lab?.notice ?? "") : OFFLINE;
    $("notice").hidden = !$("notice").textContent;
  }

  function show(state) {
    const [before, { scene }] = [shown, state];
    shown = state;
    if (!before || before.scene.id !== scene.id) {
      const sameView = Boolean(before) && before.lab.view === state.lab.view;
      $("title").textContent = scene.title;
      const paused = sameView && !before.lab.running && !state.lab.running;
      // An agent's next update is of another state, so its numbers have nothing to be compared with.
      const alike = paused && (!lab.world || before.lab.timeline.updates === state.lab.timeline.updates);
      stage.show(scene, alike && before.lab.change !== state.lab.change);
      if (!sameView) stage.camera.fit();
      steps.show(scene.steps, before || !lab ? undefined : true);
      weights.show(scene);
      bench?.showScene(scene);
      $("folds").hidden = !state.lab?.canFold && !Object.keys(scene.folds ?? {}).length;
      $("open-folds").ariaDisabled = !Object.keys(scene.folds ?? {}).length;
    } else if (before.scene.stale && !scene.stale) {
      steps.show(scene.steps);
      weights.show(scene);
    }
    $("step").ariaBusy = $("derivation-text").ariaBusy = Boolean(scene.stale);
    if (scene.stale) requestAnimationFrame(() => setTimeout(() => ask({ do: "steps" })));
    bench?.show(state.lab);
    notify();
  }

  function setTheme(dark) {
    $("frame").dataset.theme = dark ? "dark" : "light";
  }

  const { camera } = stage;
  const controls = [
    ["first", ["Home"], () => steps.goTo(0)],
    ["previous", ["ArrowLeft", "PageUp"], () => steps.goTo(steps.position - 1)],
    ["next", ["ArrowRight", "PageDown"], () => steps.next()],
    ["last", ["End"], () => steps.goTo(steps.last)],
    ["zoom-in", ["+", "="], () => camera.zoom(1.25)],
    ["zoom-out", ["-"], () => camera.zoom(0.8)],
    ["fit", ["0"], () => camera.fit()],
    [null, ["Shift+ArrowLeft"], () => camera.pan(80, 0)],
    [null, ["Shift+ArrowRight"], () => camera.pan(-80, 0)],
    [null, ["Shift+ArrowUp"], () => camera.pan(0, 80)],
    [null, ["Shift+ArrowDown"], () => camera.pan(0, -80)],
    [null, ["Escape"], () => weights.choose(-1)],
    [null, ["/"], () => $(live ? "find" : "weights").focus()],
    ["practice", ["p"], () => steps.practise(!steps.practising)],
    ["theme", ["t"], () => {
      memory.theme = $("frame").dataset.theme === "dark" ? "light" : "dark";
      setTheme(memory.theme === "dark");
    }],
  ];
  if (lab) {
    controls.push(
      ["run", ["r"], () => ask({ do: shown.lab.running ? "pause" : "run" })],
      ["apply", ["u"], () => ask({ do: "apply" })],
      ["undo", ["z"], () => ask({ do: "undo" })],
      ["reset", [], () => ask({ do: "reset" })],
      ["open-folds", ["o"], () => ask({ do: "unfold", name: null })],
      ["close-folds", ["c"], () => ask({ do: "fold" })],
    );
  }
  const keys = {};
  for (const [id, names, action] of controls) {
    if (id) $(id).onclick = action;
    for (const name of names) keys[name] = action;
  }
  listenToKeys($, keys);

  const system = matchMedia("(prefers-color-scheme: dark)");
  system.onchange = () => setTheme(memory.theme ? memory.theme === "dark" : (isDark ?? system.matches));
  system.onchange();

  const resume = () => shown.lab?.running && ask({ do: "tick" }, $("run"));
  connection.onstate = show;
  connection.onlink = (up) => {
    linked = up;
    notify();
    if (up) resume();
  };
  show(connection.state);
  if (memory.practice) steps.practice = memory.practice;
  if (memory.step) steps.goTo(Number(memory.step));
  else requestAnimationFrame(() => setTimeout(() => host.clientWidth < 700 && steps.follow()));
  if (embedded) resume();
  else $("frame").focus({ preventScroll: true });
}
