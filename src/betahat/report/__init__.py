"""Text, HTML, LaTeX and plots, all drawn from the same tables. Knows no numerics."""
