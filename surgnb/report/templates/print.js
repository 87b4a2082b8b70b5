// Expand every collapsed section while printing, and restore it afterwards.
let collapsed = [];
addEventListener("beforeprint", () => {
  collapsed = [...collapsed, ...document.querySelectorAll("details:not([open])")];
  for (const details of collapsed) details.open = true;
});
addEventListener("afterprint", () => {
  for (const details of collapsed.splice(0)) details.open = false;
});
