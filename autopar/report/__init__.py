"""Views of a compiled model: text, JSON, DOT, a visual report, a Chrome trace, and the difference of two plans.

print(graph_text(plan, fold(graph_rows(lowered))))
"""
