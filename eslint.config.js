import js from "@eslint/js";
import { createNodeResolver, importX } from "eslint-plugin-import-x";
import { defineConfig } from "eslint/config";
import globals from "globals";

const ROOT = "src/coteach/review/static";
const LAYERS = ["utils", "state", "actions", "views"].map((name) => `${ROOT}/${name}`);
// A layer imports only from itself and from those before it.
const zones = LAYERS.slice(0, -1).map((target, index) => ({ target, from: LAYERS.slice(index + 1) }));

export default defineConfig(
  {
    files: [`${ROOT}/**/*.js`],
    extends: [js.configs.recommended],
    plugins: { "import-x": importX },
    languageOptions: { globals: globals.browser },
    settings: { "import-x/resolver-next": [createNodeResolver()] },
    rules: {
      eqeqeq: "error",
      "no-var": "error",
      "prefer-const": "error",
      "import-x/no-cycle": "error",
      "import-x/no-restricted-paths": ["error", { zones }],
    },
  },
  {
    files: [`${ROOT}/views/*.js`],
    rules: {
      "no-restricted-imports": [
        "error",
        { name: "../state/store.js", importNames: ["updateState", "emitEvent"], message: "Only actions change the state." },
        { name: "../actions/api.js", message: "Only actions call the server." },
      ],
    },
  },
);
