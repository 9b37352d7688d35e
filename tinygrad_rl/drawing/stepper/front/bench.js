// The lab's own controls: the world, the update, the timeline, the settings and the numbers.
import { element, fill, onCommit, pressOnly, write } from "./dom.js";
import { cellsOf } from "./steps.js";
import { drawCurve, drawWorld } from "./world.js";

/** Keep a child for each item, and make anew only those whose key is new, so that focus stays. */
function reconcile(parent, items, make, update) {
  const old = new Map([...parent.children].map((child) => [child.dataset.name, child]));
  const names = new Set(items.map((item) => item.name));
  old.forEach((child, name) => names.has(name) || child.remove());
  items.forEach((item, k) => {
    const child = old.get(item.name) ?? make(item);
    child.dataset.name = item.name;
    if (parent.children[k] !== child) parent.insertBefore(child, parent.children[k] ?? null);
    update(child, item);
  });
}

export class Bench {
  #mode = "values";

  constructor($, ask, live) {
    Object.assign(this, { $, ask, live });
    $("finder").onsubmit = (event) => {
      event.preventDefault();
      ask({ do: "find", name: $("find").value.trim() || null }, $("find"));
    };
    $("moment").oninput = () => ask({ do: "go", text: $("moment").value }, $("updates"));
    onCommit($("updates"), () => ask({ do: "go", text: $("updates").value }, $("updates")));
    for (const button of $("world-modes").children) {
      button.onclick = () => {
        this.#mode = button.dataset.mode;
        pressOnly($("world-modes").children, (other) => other === button);
        this.#world();
      };
    }
  }

  show(lab) {
    const { $, ask } = this;
    $("run").textContent = lab.running ? "Pause" : this.live ? "Run" : "Play";
    $("undo").ariaDisabled = !lab.canUndo;
    $("close-folds").ariaDisabled = !lab.canFold;
    $("change").textContent = lab.change;
    reconcile(
      $("views"),
      lab.views,
      ({ name, label }) =>
        element("button", { onclick: () => ask({ do: "view", name }) }, label),
      (button, { name }) => button.setAttribute("aria-pressed", name === lab.view),
    );
    reconcile($("settings"), lab.settings, (item) => this.#setting(item), (label, { value }) => {
      const input = label.querySelector("input");
      if (input.type === "checkbox") input.checked = value;
      else fill(input, value);
    });
    $("findings-panel").hidden = !lab.findings.length;
    $("findings-count").textContent = `Findings: ${lab.findings.length}`;
    $("findings").replaceChildren(...lab.findings.map((text) => element("li", {}, text)));
    this.#timeline(lab.timeline);
    if ((this.world = lab.world)) this.#world();
  }

  #world() {
    this.$("world-name").textContent = this.world.headings[this.#mode];
    this.$("world-note").textContent = this.world.note;
    drawWorld(this.$("world"), this.world, this.#mode);
  }

  /** Show what belongs to the picture, which a run redraws less often. */
  showScene({ cards = [], weights, chosen, hasTable }) {
    const cardOf = ({ title, note, lines }) =>
      element(
        "li",
        {},
        element("h2", {}, title),
        element("p", {}, note),
        element("div", { class: "lines" }, ...lines.flatMap((x) => cellsOf(x, x.sides))),
      );
    this.$("cards").replaceChildren(...cards.map(cardOf));
    this.$("numbers-panel").hidden = !hasTable;
    const rows = hasTable ? weights.filter((weight) => weight.editable) : [];
    reconcile(this.$("numbers"), rows, (item) => this.#row(item), (row, weight) => {
      row.classList.toggle("chosen", this.live && weight === weights[chosen]);
      fill(Object.assign(row.querySelector("input"), { ariaLabel: weight.label }), weight.value);
      write(row.cells[0], weight.label);
      write(row.cells[2], weight.gradient);
      write(row.cells[3], weight.updated);
    });
  }

  #input(attributes, requestFor) {
    const input = element("input", attributes);
    onCommit(input, () => this.ask(requestFor(input), input));
    input.disabled = !this.live;
    return input;
  }

  #setting({ name, label, value }) {
    const isSwitch = typeof value === "boolean";
    const input = this.#input({ id: name, type: isSwitch ? "checkbox" : "text" }, (field) => ({
      do: "set",
      name,
      text: String(isSwitch ? field.checked : field.value),
    }));
    const caption = element("span", {}, label);
    if (isSwitch) return element("label", { class: "field switch" }, input, caption);
    return element("label", { class: "field" }, caption, input);
  }

  #row({ name }) {
    const edit = (field) => ({ do: "edit", name, text: field.value });
    const input = this.#input({}, edit);
    const cell = element("td", {}, element("div", { class: "field" }, input));
    const results = [1, 2].map(() => element("td", { class: "answer" }));
    return element("tr", {}, element("th"), cell, ...results);
  }

  #timeline({ updates, furthest, curve }) {
    const { $ } = this;
    drawCurve($("curve"), curve);
    $("moment").max = furthest;
    if (!$("moment").matches(":active")) $("moment").value = updates;
    fill($("updates"), String(updates));
    $("furthest").textContent = `of ${furthest}`;
  }
}
