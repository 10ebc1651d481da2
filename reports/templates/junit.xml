<?xml version="1.0" encoding="UTF-8"?>
<testsuite name="tpusim compare" tests="{{ comparison.checks.len() + 1 }}" failures="{{ failures }}" errors="{{ comparison.incomparable.len().min(1) }}">
  <testcase classname="tpusim" name="the runs are comparable">
    {%- if !comparison.incomparable.is_empty() %}<error message="{{ comparison.headline }}">{{ details }}</error>{% endif -%}
  </testcase>
{%- for check in comparison.checks %}
  <testcase classname="tpusim" name="{{ check.name }}">
    {%- if !check.passed %}<failure message="{{ check.detail }}. {{ comparison.headline }}">{{ details }}</failure>{% endif -%}
  </testcase>
{%- endfor %}
</testsuite>

