// On a phone, each row of a wide table is laid out as a card, so each cell needs its column heading as a label.
for (const table of document.querySelectorAll(".scroll table")) {
  const [header, ...rows] = table.rows;
  table.classList.toggle("cards", header.cells.length > 2);
  for (const cell of rows.flatMap((row) => [...row.cells]))
    cell.dataset.label = header.cells[cell.cellIndex].textContent;
}
