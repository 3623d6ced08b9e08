# Rscript voom.R DIRECTORY FORMULA
# Reads counts.csv (genes x samples) and samples.csv, and writes limma's test of the last
# coefficient to voom.csv.
suppressMessages(library(edgeR))
arguments <- commandArgs(trailingOnly = TRUE)
read_table <- function(name) read.csv(file.path(arguments[1], name), row.names = 1)
samples <- read_table("samples.csv")
design <- model.matrix(as.formula(arguments[2]), samples)
counts <- DGEList(read_table("counts.csv"))
counts <- counts[filterByExpr(counts, model.matrix(~condition, samples)), , keep.lib.sizes = FALSE]
fit <- eBayes(lmFit(voom(calcNormFactors(counts), design, span = 0.5), design))
table <- topTable(fit, coef = ncol(design), number = Inf, sort.by = "none")
write.csv(signif(table[c("logFC", "t", "P.Value", "adj.P.Val")], 8), file.path(arguments[1], "voom.csv"))
