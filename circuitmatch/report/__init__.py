"""A report for people: in the terminal, and as files."""

from circuitmatch.report.folder import read_report, write_folder
from circuitmatch.report.page import render_page, render_summary
from circuitmatch.report.terminal import summary

__all__ = ["read_report", "render_page", "render_summary", "summary", "write_folder"]
