// The busy flag, the error, the spot check's notice, and the footer's message.

/** @import { MessagePart } from "../state/types.js" */

import { isBusy } from "../state/selectors.js";
import { state, subscribe } from "../state/store.js";
import { getElement, getMain, showText } from "../utils/dom.js";
import { renderChoice, renderName } from "./names.js";

/** @param {MessagePart} part */
function renderMessagePart(part) {
  if (typeof part === "string") return part;
  return "choice" in part ? renderChoice(part.choice) : renderName(part.className);
}

export function mountNotices() {
  subscribe(["tasks"], () => (getMain().ariaBusy = String(isBusy())));
  subscribe(["error"], () => showText("error", state.error));
  subscribe(["overview"], () => showText("notice", state.overview.spot_check_notice ?? ""));
  subscribe(["message"], () => getElement("message").replaceChildren(...state.message.map(renderMessagePart)));
}
