"""What an attention site computes, as plain frozen data. Knows neither FX nor any kernel."""
