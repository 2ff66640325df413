"""Evidence about scored rows: figures, plots and the HTML report. Nothing here imports torch."""
