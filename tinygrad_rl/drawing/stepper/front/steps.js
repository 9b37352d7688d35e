// Stepping through the passes, and practice mode, in which the reader supplies each result.
import { clamp, complain, element } from "./dom.js";

/** With a comma for its point, this could be a thousand or one. The lab's fields refuse it too. */
const AMBIGUOUS = /^[-+]?[1-9]\d{0,2}\.\d{3}$/;

/** Return the two cells of a line, `symbol = side = side`. A side may be an element. */
export function cellsOf({ symbol, relation }, sides) {
  const signed = (side, k) => [element("span", {}, `${k ? "=" : relation} `, side), " "];
  return [element("div", { class: "symbol" }, symbol), element("div", {}, ...sides.flatMap(signed))];
}

export class Steps {
  position = 0;
  practising = false;
  #steps = [];
  /** For each line that is settled, by "step.line": whether the reader found it. */
  #settled = new Map();

  constructor($, stage, onMove) {
    Object.assign(this, { $, stage, onMove });
    $("progress").oninput = () => this.goTo(Number($("progress").value));
  }

  get last() {
    return this.#steps.length - 1;
  }

  /** Show new steps from the same position. One that is at the end stays at the end. */
  show(steps, atEnd = this.position > 0 && this.position === this.last) {
    if (JSON.stringify(steps) !== JSON.stringify(this.#steps)) this.#settled.clear();
    this.#steps = steps;
    this.position = atEnd ? this.last : Math.min(this.position, this.last);
    this.#draw();
  }

  goTo(wanted) {
    this.position = clamp(wanted, 0, this.last);
    this.#draw();
    this.$("step").scrollTop = 0;
    this.follow();
    this.onMove();
  }

  follow() {
    this.stage.follow(this.#steps[this.position].finds);
  }

  practise(on) {
    this.practising = on;
    this.#settled.clear();
    this.goTo(on ? 1 : this.position);
    this.#focus();
  }

  /** The reader's practice so far as text, or "". It outlasts a reload. */
  get practice() {
    return this.practising ? JSON.stringify({ steps: this.#steps, settled: [...this.#settled] }) : "";
  }

  set practice(text) {
    const { steps, settled } = JSON.parse(text);
    this.practising = true;
    this.#settled = new Map(JSON.stringify(steps) === JSON.stringify(this.#steps) ? settled : []);
  }

  /** The first line of this step that the reader has yet to answer, or −1. */
  get #asked() {
    const open = (line, k) => line.accepted && !this.#settled.has(`${this.position}.${k}`);
    return this.practising ? this.#steps[this.position].lines.findIndex(open) : -1;
  }

  #draw() {
    const { $, stage, position } = this;
    const [step, asked] = [this.#steps[position], this.#asked];
    const hidden = this.#steps.slice(asked < 0 ? position + 1 : position);
    const foundIn = (phase) => hidden.filter((s) => s.phase === phase).flatMap((s) => s.finds);
    stage.mark("no-value", foundIn("Forward"));
    stage.mark("no-gradient", foundIn("Backward"));
    stage.mark("found", step.finds);
    stage.mark("read", step.reads);
    stage.setTooltips(!this.practising);

    $("frame").dataset.phase = $("phase").textContent = step.phase;
    $("frame").classList.toggle("practising", this.practising);
    $("practice").setAttribute("aria-pressed", this.practising);
    $("step-title").textContent = step.title;
    $("step-lines").replaceChildren(
      ...(step.note ? [element("div", { class: "prose soft" }, step.note)] : []),
      ...step.lines.slice(0, asked < 0 ? undefined : asked + 1).flatMap((line, k) => {
        const right = this.#settled.get(`${position}.${k}`);
        const result = element("b", { class: right ? "right" : "" }, line.sides.at(-1));
        const last = k === asked ? this.#question(line, `${position}.${k}`) : result;
        return cellsOf(line, [...line.sides.slice(0, -1), last]);
      }),
    );
    const found = [...this.#settled.values()].filter(Boolean).length;
    $("score").textContent = this.#settled.size ? `${found} of ${this.#settled.size} right` : "";
    $("counter").textContent = `Step ${position} of ${this.last}`;
    Object.assign($("progress"), { max: this.last, value: position });
    // A button that is really disabled would drop the keyboard's focus.
    const ends = { first: 0, previous: 0, next: this.last, last: this.last };
    for (const [id, end] of Object.entries(ends)) $(id).ariaDisabled = position === end;
  }

  #question({ symbol, accepted: [least, most] }, key) {
    const input = element("input", { id: "answer", "aria-label": `Your value of ${symbol}` });
    const settle = (right) => {
      this.#settled.set(key, right);
      this.#draw();
      this.#focus();
      this.onMove();
    };
    const onsubmit = (event) => {
      event.preventDefault();
      const text = input.value.trim().replace("−", "-").replace(",", ".");
      const value = text ? Number(text) : NaN;
      const fits = (x) => least <= x && x <= most;
      if (AMBIGUOUS.test(text) && input.value.includes(",")) {
        complain(input, `That comma can be read in two ways. Type ${text.replace(".", "")} or ${text}.`);
      } else if (fits(value)) settle(true);
      else if (Number.isNaN(value)) complain(input, "Type a number, such as -0.25.");
      else complain(input, fits(-value) ? "Check the sign." : "Not yet. Give three digits or more.");
    };
    const check = element("button", { class: "primary" }, "Check");
    const show = element("button", { type: "button", onclick: () => settle(false) }, "Show");
    return element("form", { class: "field", onsubmit, autocomplete: "off" }, input, check, show);
  }

  #focus() {
    (this.$("answer") ?? this.$("next")).focus();
  }

  next() {
    this.goTo(this.position + 1);
    if (this.practising) this.#focus();
  }
}
