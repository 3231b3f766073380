"""From ATen to a site, or to the reason why there is none."""
