// The picture, whose parts the steps show, hide and mark.
import { Camera } from "./camera.js";

export class Stage {
  #parts = new Map();

  constructor(node, onTap) {
    this.node = node;
    this.camera = new Camera(node, (target) =>
      onTap(target.closest(".clickable")?.id.replace(/_label$/, "")),
    );
  }

  show(scene, markChanges) {
    const texts = () => [...this.node.querySelectorAll("text")];
    const before = new Set(texts().map((text) => text.textContent));
    this.node.innerHTML = scene.svg; // Python escaped every name
    this.#parts = new Map([...this.node.querySelectorAll("[id]")].map((part) => [part.id, part]));
    this.camera.watch(this.node.querySelector("svg"));

    const roles = new Map(Object.entries(scene.inks).map(([role, ink]) => [ink, role]));
    for (const text of texts()) {
      text.classList.add(roles.get(text.getAttribute("fill")) ?? "other");
      text.classList.toggle("changed", markChanges && !before.has(text.textContent));
    }
    const changed = this.node.querySelectorAll(".changed");
    setTimeout(() => changed.forEach((text) => text.classList.remove("changed")), 2500);
    this.node.querySelectorAll('[id$="_label"]').forEach((label) => label.classList.add("label"));
    this.mark("plain", scene.plain);
    this.mark("finding", scene.findings);
    this.mark("clickable", [
      ...scene.weights.flatMap((weight) => weight.shownBy),
      ...Object.keys(scene.folds ?? {}),
    ]);
    // A thin line is hard to hit, so each gets a wide twin, which is also its highlighter stroke.
    for (const line of this.node.querySelectorAll(".edge > path")) {
      const grip = line.cloneNode();
      grip.removeAttribute("stroke-dasharray");
      grip.classList.add("grip");
      line.before(grip);
    }
  }

  /** Return the elements of some boxes, or of arrows and their labels. */
  #groups(ids) {
    return ids.flatMap((id) => [id, `${id}_label`].flatMap((name) => this.#parts.get(name) ?? []));
  }

  /** Give a class to these parts, and take it from all others. */
  mark(name, ids) {
    this.node.querySelectorAll(`[id].${name}`).forEach((part) => part.classList.remove(name));
    this.#groups(ids).forEach((part) => part.classList.add(name));
  }

  /** What an arrow says on hover would give its gradient away. */
  setTooltips(shown) {
    for (const title of this.node.querySelectorAll("title")) {
      title.dataset.text ??= title.textContent;
      title.textContent = shown ? title.dataset.text : "";
    }
  }

  /** Bring some parts into view, or else the chosen weight. */
  follow(ids) {
    const groups = ids.length ? this.#groups(ids) : [...this.node.querySelectorAll(".chosen")];
    const boxes = groups.filter((group) => group.matches(".node:not(.label)"));
    this.camera.follow(boxes.length ? boxes : groups);
  }
}
