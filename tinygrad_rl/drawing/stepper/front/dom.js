// Making elements. Text is always set as text, since it may hold a user's names.

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

export const element = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

export const shape = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const clamp = (value, least, most) => Math.max(least, Math.min(most, value));

/** Set an element's text. If that is as it was, the browser has nothing to lay out. */
export function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Press one button of a group, and release the others. */
export function pressOnly(buttons, isPressed) {
  for (const button of buttons) button.setAttribute("aria-pressed", isPressed(button));
}

/** Say beside a control why its value was refused. With no message, take that back. */
export function complain(control, message) {
  const field = control.closest(".field");
  field.querySelector(".refusal")?.remove();
  control.setAttribute("aria-invalid", Boolean(message));
  if (message) field.append(element("span", { class: "refusal", role: "alert" }, message));
}

/** Call `commit` when the reader has typed another value, and presses Enter or leaves the field. */
export function onCommit(input, commit) {
  input.onchange = () => {
    if (input.type === "text" && input.value === input.defaultValue) return;
    if (input.type === "text") input.defaultValue = input.value; // the typing is over
    commit();
  };
}

/** Show a value in a field, unless the reader is typing another, or has one to mend. */
export function fill(input, text) {
  if (input.value === text && input.dataset.shown === text && input.ariaInvalid !== "true") return;
  const typing = input.matches(":focus") && input.value !== input.defaultValue;
  if (typing || (input.ariaInvalid === "true" && input.dataset.shown === text)) return;
  input.value = input.defaultValue = input.dataset.shown = text;
  complain(input, null);
}
