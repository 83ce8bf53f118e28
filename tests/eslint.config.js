import js from "@eslint/js";

export default [
  // wasm-bindgen writes it.
  { ignores: ["web/package/src/bindings.js"] },
  js.configs.recommended,
  // tsc knows each environment's globals, and reports undefined names itself.
  { rules: { "no-undef": "off", eqeqeq: "error", "no-var": "error", "prefer-const": "error" } },
];
