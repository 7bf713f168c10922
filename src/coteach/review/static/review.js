// The entry point. Data flows one way: a view calls an action, the action updates the state and
// emits an event, and the views that subscribe to that event draw the state. A directory imports
// only from those before it in the order utils, state, actions, views.

import { loadOverview, refreshView } from "./actions/loading.js";
import { navigate, readUrlLocation, restoreLocation, setLocation } from "./actions/navigation.js";
import { pollRetraining } from "./actions/retraining.js";
import { runTask } from "./actions/tasks.js";
import { mountClasses } from "./views/classes.js";
import { mountConflicts } from "./views/conflicts.js";
import { mountFind } from "./views/find.js";
import { mountFooter } from "./views/footer.js";
import { mountGrid } from "./views/grid.js";
import { mountHeader } from "./views/header.js";
import { mountHistory } from "./views/history.js";
import { mountKeyboard } from "./views/keyboard.js";
import { mountNotices } from "./views/notices.js";
import { mountOverview } from "./views/overview.js";
import { mountQueue } from "./views/queue.js";
import { mountRetraining } from "./views/retraining.js";
import { mountStatus } from "./views/status.js";
import { mountTags } from "./views/tags.js";
import { mountZoom } from "./views/zoom.js";

mountNotices();
runTask(async () => {
  restoreLocation();
  await loadOverview();
  // These views accept input, which needs the overview.
  mountHeader();
  mountStatus();
  mountTags();
  mountQueue();
  mountGrid();
  mountOverview();
  mountFind();
  mountHistory();
  mountClasses();
  mountFooter();
  mountConflicts();
  mountRetraining();
  mountZoom();
  mountKeyboard();
  addEventListener("popstate", () => navigate(readUrlLocation(), false));
  setLocation({}, false);
  await refreshView();
  pollRetraining();
});
