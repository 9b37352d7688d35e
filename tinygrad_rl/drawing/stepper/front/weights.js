// The chosen weight: its derivation, its paths and, in the lab, its value.
import { complain, element, fill, onCommit, pressOnly } from "./dom.js";

const CHECK = /(backprop|finite differences) [^\s<]+ [✓✗]/g;

export class Weights {
  #weights = [];
  #chosen = null;
  #label = null;

  /** `ask` sends a request to the lab, and is null where every derivation is in the page. */
  constructor($, stage, ask) {
    Object.assign(this, { $, stage, ask });
    $("weights").onchange = () => this.choose($("weights").selectedIndex - 1);
    const edit = (text, more) =>
      ask({ do: "edit", name: this.#chosen.name, text, ...more }, $("value"));
    onCommit($("value"), () => edit($("value").value));
    $("dial").oninput = () => {
      // A drag is one change to undo.
      edit($("dial").valueAsNumber.toPrecision(3), { dragging: this.dragging });
      this.dragging = true;
    };
    $("dial").onchange = () => (this.dragging = false);
  }

  /** A stale scene has no derivation yet, and the last one stays, dimmed, until it comes. */
  show({ weights, chosen, stale }) {
    const kept = this.ask ? -1 : weights.findIndex((weight) => weight.label === this.#label);
    this.#weights = weights;
    const [list, labels] = [this.$("weights"), ["a weight…", ...weights.map((x) => x.label)]];
    if (labels.length !== list.length || labels.some((label, k) => label !== list[k].text)) {
      list.replaceChildren(...labels.map((label) => new Option(label)));
    }
    this.$("derivation").hidden = weights.length === 0;
    this.#draw(kept < 0 ? (chosen ?? -1) : kept, stale);
  }

  choose(number) {
    if (this.ask) this.ask({ do: "choose", name: this.#weights[number]?.name ?? null });
    else this.#draw(number);
  }

  /** Choose the weight of a box or arrow. Where it has several, each click takes the next. */
  chooseAt(part) {
    const own = this.#weights.filter((weight) => weight.shownBy.includes(part));
    const next = own[(own.indexOf(this.#chosen) + 1) % own.length];
    if (next) this.choose(this.#weights.indexOf(next));
  }

  #draw(number, stale = false) {
    const { $, stage } = this;
    const weight = (this.#chosen = this.#weights[number]);
    const isSame = weight?.label === this.#label;
    if (!isSame) {
      $("derivation").scrollTo(0, 0);
      complain($("value"), null);
    }
    this.#label = weight?.label;
    $("weights").selectedIndex = number + 1;
    $("hint").hidden = Boolean(weight);
    // Python escaped every name. A check stays on one line.
    const html = (weight?.html ?? "").replace(CHECK, "<span class=check>$&</span>");
    if (!stale || !isSame) $("derivation-text").innerHTML = html;
    stage.mark("chosen", weight?.shownBy ?? []);
    stage.mark("on-path", weight?.parts ?? []);

    const buttons = (weight?.paths ?? []).map((path) => {
      const onclick = ({ target }) => {
        const alone = target.ariaPressed === "false";
        pressOnly(buttons, (button) => alone && button === target);
        stage.mark("on-path", alone ? path.parts : weight.parts);
      };
      return element("button", { "aria-pressed": false, onclick }, path.text);
    });
    $("paths").replaceChildren(...buttons);

    $("editor").hidden = !weight?.editable;
    if (weight?.editable) {
      fill($("value"), weight.value);
      const { reach, value } = weight;
      // The answer to an earlier key press must not pull the slider back.
      if (!this.dragging && !this.ask?.isEditWaiting()) Object.assign($("dial"), { min: -reach, max: reach, value });
    }
  }
}
