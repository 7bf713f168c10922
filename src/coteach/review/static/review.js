import { bindActions } from "./actions.js";
import { bindHeader } from "./header.js";
import { bindKeyboard } from "./keyboard.js";
import { loadOverview, navigate, readAddress, refreshView, setLocation } from "./navigation.js";
import { bindRetraining, followRetraining } from "./retraining.js";
import { state } from "./state.js";
import { runTask } from "./tasks.js";

runTask(async () => {
  state.location = readAddress();
  await loadOverview();
  for (const bind of [bindHeader, bindActions, bindKeyboard, bindRetraining]) bind();
  addEventListener("popstate", () => navigate(readAddress(), false));
  setLocation({}, false);
  await refreshView();
  followRetraining();
});
